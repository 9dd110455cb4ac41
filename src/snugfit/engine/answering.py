"""How the answers to one chat are read, and what they are held to."""

from collections.abc import Sequence
from functools import cached_property

from snugfit.chat.answer_parser import AnswerParser, AnswerPatterns, AnswerStart
from snugfit.chat.parts import Parser
from snugfit.chat.probes import Tools
from snugfit.chat.response_template import ResponseTemplateParser
from snugfit.engine.chat import Chat
from snugfit.engine.constraint import AnswerConstraint, AnswerRules
from snugfit.engine.grammar import Constraint, Grammar, Structure
from snugfit.engine.text import AnswerText, Detokenizer
from snugfit.model.chat_tokenizer import ChatTokenizer

_PROMPT_TAIL_CHARS = 2**14  # in which a response template finds the start of the assistant's turn


class Answering:
    """For a plain prompt, whose answer is the text that follows it."""

    def __init__(self, tokenizer: ChatTokenizer, prompt_tokens: list[int], structure: Structure | None = None) -> None:
        self.tokenizer = tokenizer
        self.prompt_tokens = prompt_tokens
        self.structure = structure

    def text(self, stops: Sequence[str], stop_tokens: frozenset[int], skip_special: bool = True) -> AnswerText:
        detokenizer = Detokenizer(lambda ids: self.tokenizer.decode(ids, skip_special), self.prompt_tokens)
        return AnswerText(detokenizer, stops, stop_tokens)

    def constraint(self, grammar: Grammar | None, stop_tokens: frozenset[int]) -> Constraint | None:
        """`grammar` is that of `structure`."""
        return grammar.copy() if grammar else None


class ChatAnswering(Answering):
    def __init__(self, tokenizer: ChatTokenizer, prompt_tokens: list[int], chat: Chat, text: str, start: AnswerStart):
        self._chat = chat
        self._start = start
        self._prompt_tail = text[-_PROMPT_TAIL_CHARS:]
        self._template = tokenizer.template
        self._format = tokenizer.template.answer_format
        self._has_markup = bool(chat.tools or self._format.reasoning or tokenizer.needs_response_template)
        # A new message does not go on from the prompt's text, and so has no space before its first word.
        super().__init__(tokenizer, prompt_tokens if start.continues_text else [], self._structure())

    def text(self, stops: Sequence[str], stop_tokens: frozenset[int], skip_special: bool = True) -> AnswerText:
        if not self._has_markup:
            return super().text(stops, stop_tokens, skip_special)
        skipped = self.tokenizer.special_ids_outside_answers if skip_special else frozenset()

        def decode(ids: list[int]) -> str:
            return self.tokenizer.decode([token for token in ids if token not in skipped], skip_special=False)

        max_calls = None if self._chat.parallel_tool_calls else 1
        return AnswerText(Detokenizer(decode, self.prompt_tokens), stops, stop_tokens, self._parser(), max_calls)

    def constraint(self, grammar: Grammar | None, stop_tokens: frozenset[int]) -> Constraint | None:
        if not grammar and self._budget is None:
            return None
        own_grammar = grammar.copy() if grammar else None
        return AnswerConstraint(self._rules, self._start, own_grammar, self.text([], stop_tokens))

    def _parser(self) -> Parser:
        # What the grammar alone writes, such as a forced call, has none of a response template's markup.
        is_all_grammar = self._chat.must_call or (self.structure and not self._chat.tools)
        if self.tokenizer.needs_response_template and not is_all_grammar:
            return ResponseTemplateParser(self.tokenizer.backend, self._prompt_tail, self._chat.tools)
        return AnswerParser(self._patterns, self._start, is_structured=self.structure is not None)

    @cached_property
    def _patterns(self) -> AnswerPatterns:
        return AnswerPatterns(self._format, self._chat.tools, self.tokenizer.special_tokens_in_answers)

    @cached_property
    def _budget(self) -> int | None:
        chat = self._chat
        if not self._format.reasoning:
            return None
        if chat.thinking_token_budget is None and chat.reasoning_effort:
            return self._template.efforts.budget(chat.reasoning_effort)
        return chat.thinking_token_budget

    @cached_property
    def _rules(self) -> AnswerRules:
        may_choose_call = self._chat.tools and not self._chat.must_call
        call_starts = self._call_starts if may_choose_call else []
        return AnswerRules.of(self._format.reasoning, call_starts, self._budget, self.tokenizer.encode_markup)

    def _structure(self) -> Structure | None:
        chat = self._chat
        if chat.must_call:
            return Structure("json", {"anyOf": _call_schemas(chat.tools)})
        structure = chat.structure
        if structure and structure.kind == "json" and chat.tools and not self._call_starts:
            answer = structure.definition | {"$id": "urn:answer"}  # calls are bare JSON, so the schema must admit them
            return Structure("json", {"anyOf": [answer, *_call_schemas(chat.tools, self._arguments_key)]})
        return structure

    @property
    def _call_starts(self) -> list[str]:
        return self._template.call_starts([tool["function"]["name"] for tool in self._chat.tools])

    @property
    def _arguments_key(self) -> str:
        return getattr(self._format.calls, "arguments_key", "arguments")


def _call_schemas(tools: Tools, arguments_key: str = "arguments") -> list[dict[str, object]]:
    schemas: list[dict[str, object]] = []
    for index, tool in enumerate(tools):
        function = tool["function"]
        # With an id of its own, a schema's references still lead to its own definitions.
        arguments = {"type": "object"} | (function.get("parameters") or {}) | {"$id": f"urn:tool:{index}"}
        schema = {
            "type": "object",
            "properties": {"name": {"const": function["name"]}, arguments_key: arguments},
            "required": ["name", arguments_key],
            "additionalProperties": False,
        }
        schemas.append(schema)
    return schemas
