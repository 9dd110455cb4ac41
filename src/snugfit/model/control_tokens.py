"""Keeps a special token that is spelt in a message as text, so that no message can forge a turn or a tool's result."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from tokenizers import pre_tokenizers

from snugfit.data import Message

# A noncharacter that is put inside a spelt token. The tokenizer removes it, once it has looked for its added tokens.
BREAK = "\ufdd0"

_SWITCH = re.compile(r"""replace\(\s*["'](/\w+)["']""")  # such as /no_think, which a template cuts from a message


def remove_breaks_in(tokenizer: Any) -> None:
    """A model's image processor calls the tokenizer itself, so the tokenizer has to do this."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return
    steps: list[Any] = [pre_tokenizers.Split(BREAK, "removed")]
    if isinstance(backend.pre_tokenizer, pre_tokenizers.Metaspace):  # it may put a space before each piece
        steps.insert(0, backend.pre_tokenizer)
    elif backend.pre_tokenizer is not None:
        steps.append(backend.pre_tokenizer)
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)


class Escaper:
    def __init__(self, tokens: Iterable[str], switches: Iterable[str] = ()) -> None:
        # It matches a token's first character alone, so that tokens that overlap are all found.
        by_start = _by_first_character(token for token in tokens if len(token) > 1)
        starts = [f"{re.escape(start)}(?={_trie_pattern(rests)})" for start, rests in by_start.items()]
        self._pattern = re.compile("|".join(starts) or "(?!)")
        self._any_start = re.compile("|".join(map(re.escape, by_start)) or "(?!)")
        self._switches = set(switches)

    def __call__(self, value: Any) -> Any:
        """Escapes every string in a JSON value."""
        if isinstance(value, str):
            has_switch = any(switch in value for switch in self._switches)  # the text around it may join into a token
            pattern = self._any_start if has_switch else self._pattern
            return pattern.sub(rf"\g<0>{BREAK}", value)
        if isinstance(value, list | tuple):
            return [self(item) for item in value]
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return value

    def content(self, content: Any) -> Any:
        """Images are left as they are. A template may join texts, so those that spell a token together become one."""
        if not isinstance(content, list):
            return self(content)
        parts = []
        for is_text, group in groupby(content, key=lambda part: part.get("type") == "text"):
            run = list(group)
            if not is_text:
                parts += run
                continue
            escaped = self(run)
            whole = self("".join(part["text"] for part in run))
            is_spelt_across = whole != "".join(part["text"] for part in escaped)
            parts += [{"type": "text", "text": whole}] if is_spelt_across else escaped
        return parts


class ControlTokens:
    """The special tokens, and the other added tokens that the chat template writes, such as <tool_response>."""

    def __init__(self, special: set[str], in_template: set[str], in_answers: set[str], source: str) -> None:
        switches = _SWITCH.findall(source)
        self.escape = Escaper(special | in_template, switches)
        # A system message may teach the model's markup, and an assistant's turn may hold it.
        self._escape_turn_marks = Escaper(special - in_answers, switches)

    def escape_turn(self, turn: Message) -> Message:
        escape_content = self._escape_turn_marks if turn["role"] in ("system", "assistant") else self.escape
        fields = {key: value for key, value in turn.items() if key != "content"}
        return self.escape(fields) | {"content": escape_content.content(turn["content"])}


def _trie_pattern(words: list[str]) -> str:
    """Matches where any of the words begins, in a time that does not grow with their number."""
    if "" in words:
        return ""
    if len(words) == 1:
        return re.escape(words[0])
    branches = [re.escape(start) + _trie_pattern(rests) for start, rests in _by_first_character(words).items()]
    return f"(?:{'|'.join(branches)})"


def _by_first_character(words: Iterable[str]) -> dict[str, list[str]]:
    rests: dict[str, list[str]] = {}
    for word in words:
        rests.setdefault(word[0], []).append(word[1:])
    return rests
