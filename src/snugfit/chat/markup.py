"""Takes apart the markup that a chat template writes, and makes patterns of it."""

from collections.abc import Iterable

import regex

from snugfit.chat.probes import CALL_ID, TOOL_NAME
from snugfit.chat.scanner import SPACE

TAG = regex.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")  # such as <|im_end|>, </think> or [TOOL_CALLS]

_PIECE = regex.compile(rf"<[^<>]+>|{TAG.pattern}|[^\s<\[]+|.", regex.DOTALL)
_SLOT = regex.compile(f"({TOOL_NAME}|{CALL_ID})")
_WORD = regex.compile(rf"{TAG.pattern}|\w+|\S")


def pieces(text: str) -> list[str]:
    """Its tags, its other runs of characters, and each of its spaces."""
    return _PIECE.findall(text)


def common_prefix(first: str, *others: str) -> str:
    """It ends between two pieces, so that `<think>` and `<tool_call>` have nothing in common."""
    shared = []
    for column in zip(pieces(first), *map(pieces, others), strict=False):
        if len(set(column)) > 1:
            break
        shared.append(column[0])
    return "".join(shared)


def loose_pattern(markup: str, tool_names: Iterable[str] = ()) -> str:
    """Matches the markup with any spacing, and with any tool's name, id and number in place of the probe's."""
    slots = {TOOL_NAME: name_pattern(tool_names), CALL_ID: r"[\w.:-]{1,128}"}
    words = [word for text in _SLOT.split(markup) for word in _WORD.findall(text)]
    slots |= {word: r"\d{1,9}" for word in words if word.isdecimal()}
    return SPACE.join(slots.get(word) or regex.escape(word) for word in words)


def name_pattern(tool_names: Iterable[str]) -> str:
    names = "|".join(regex.escape(name) for name in tool_names)
    return rf"(?P<name>{names})(?=[^\w.-])"
