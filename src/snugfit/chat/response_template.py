"""Reads an answer with transformers' response parser, for a model that has a response template."""

import logging
from typing import Any

from snugfit.chat.parts import Part, PartWriter
from snugfit.chat.probes import REASONING_FIELDS, Tools
from snugfit.chat.values import parameters_by_name, typed_arguments
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)


class ResponseTemplateParser:
    """That parser gives a call only once it is whole. What it cannot read as a call to one of the tools stays text."""

    def __init__(self, tokenizer: Any, prompt: str, tools: Tools) -> None:
        try:
            self._parser = tokenizer.get_response_parser(prefix=prompt, tools=tools or None)
        except Exception as error:
            raise InputError(f"transformers cannot use the model's response_template: {error!s:.400}") from error
        self._parameters = parameters_by_name(tools)
        self._writer = PartWriter()
        self._call_text: list[str] = []
        self._has_failed = False
        self.is_reasoning = False
        self._handle([event for event in self._parser.initial_events if event["type"] != "region_chunk"])
        self._writer.take()  # these were the prompt's

    def add(self, piece: str, is_last: bool) -> list[Part]:
        if not self._has_failed:
            try:
                self._handle(self._parser.feed(piece))
                piece = ""
                if is_last:
                    self._handle(self._parser.finalize()[1])
            except Exception as error:  # a checkpoint's template may make the parser raise anything
                log.warning("The response template cannot read an answer, whose rest stays text: %.200a", error)
                self._has_failed = True
                self._write_call_as_text()
        if self._has_failed:
            self._writer.content(piece)
        if is_last:
            self._writer.flush_space()
        return self._writer.take()

    def _handle(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            field = event["field"]
            text = event.get("text", "")
            if field in REASONING_FIELDS:
                self.is_reasoning = event["type"] != "region_close"
                self._writer.start_message()
                self._writer.reasoning(text)
            elif field != "tool_calls":
                self._writer.content(text)
            elif event["type"] == "region_close":
                self._write_calls(event["value"])
            else:
                self._call_text.append(text)

    def _write_calls(self, value: Any) -> None:
        calls = value if isinstance(value, list) else [value]
        functions = [call.get("function", call) if isinstance(call, dict) else None for call in calls]
        for function in functions:
            if not isinstance(function, dict) or str(function.get("name")) not in self._parameters:
                self._write_call_as_text()
                continue
            name = function["name"]
            self._writer.call(name)
            self._writer.arguments(typed_arguments(function.get("arguments") or {}, self._parameters[name]))
        self._call_text = []

    def _write_call_as_text(self) -> None:
        self._writer.content("".join(self._call_text))
        self._call_text = []
