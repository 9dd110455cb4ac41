"""The parts of an answer: reasoning, text and tool calls."""

import secrets
from collections.abc import Iterable
from itertools import groupby
from typing import Any, Literal, NamedTuple, Protocol

Kind = Literal["reasoning", "content", "call", "arguments"]


class Part(NamedTuple):
    """A "call" has the tool's name as its text. The "arguments" after it are pieces of one JSON object."""

    kind: Kind
    text: str


class Parser(Protocol):
    """Turns an answer's text into parts, as it comes."""

    is_reasoning: bool

    def add(self, piece: str, is_last: bool) -> list[Part]: ...


class PlainParser:
    """For an answer that is all text."""

    is_reasoning = False

    def add(self, piece: str, is_last: bool) -> list[Part]:
        return [Part("content", piece)] if piece else []


class PartWriter:
    """Collects parts, without the whitespace that only sets reasoning and calls apart from the text."""

    def __init__(self) -> None:
        self._parts: list[Part] = []
        self._space: dict[Kind, str] = {"reasoning": "", "content": ""}  # held until more text of its kind follows
        self._begun: set[Kind] = set()
        self._strips_content = False

    def start_message(self) -> None:
        """Says that markup has been read, so that whitespace before the text is the markup's."""
        self._strips_content = True

    def reasoning(self, text: str) -> None:
        self._write("reasoning", text, strips_start=True)

    def content(self, text: str) -> None:
        self._write("content", text, strips_start=self._strips_content)

    def call(self, name: str) -> None:
        self.start_message()
        self._begun.add("call")
        self._parts.append(Part("call", name))

    def arguments(self, text: str) -> None:
        self._parts.append(Part("arguments", text))

    def flush_space(self) -> None:
        """Writes the whitespace that the text ends in, if it is the answer's own."""
        is_own = "content" in self._begun or not self._strips_content
        if self._space["content"] and is_own and "call" not in self._begun:
            self._parts.append(Part("content", self._space["content"]))
            self._space["content"] = ""

    @property
    def has_content(self) -> bool:
        return "content" in self._begun

    def take(self) -> list[Part]:
        parts = merged(self._parts)
        self._parts = []
        return parts

    def _write(self, kind: Kind, text: str, strips_start: bool) -> None:
        words = text.rstrip()
        if not words:
            self._space[kind] += text
            return
        space_after = text[len(words) :]
        words = self._space[kind] + words
        if strips_start and kind not in self._begun:
            words = words.lstrip()
        self._begun.add(kind)
        self._space[kind] = space_after
        self._parts.append(Part(kind, words))


def merged(parts: Iterable[Part]) -> list[Part]:
    """Joins each run of reasoning, of text and of arguments."""
    result: list[Part] = []
    for kind, run in groupby(parts, key=lambda part: part.kind):
        if kind == "call":
            result += run
        else:
            result.append(Part(kind, "".join(part.text for part in run)))
    return result


def text_of(parts: Iterable[Part], kind: Kind) -> str:
    return "".join(part.text for part in parts if part.kind == kind)


def tool_calls_of(parts: Iterable[Part]) -> list[dict[str, Any]]:
    """A whole answer's calls, in OpenAI's form."""
    calls = []
    for kind, text in merged(parts):
        if kind == "call":
            function = {"name": text, "arguments": ""}
            calls.append({"id": new_call_id(), "type": "function", "function": function})
        elif kind == "arguments":
            function["arguments"] = text
    return calls


def new_call_id() -> str:
    return secrets.token_hex(5)[:9]  # Mistral's templates take only ids of nine characters
