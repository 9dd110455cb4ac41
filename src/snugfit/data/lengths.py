"""Keeps records short enough to tokenize, which takes some hundreds of bytes of memory for each token."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from snugfit.data.chats import Message, Record, ToolChat, text_of
from snugfit.data.source import PIECE

MAX_WHOLE = 2**17  # characters
_LINE_OR_PIECE = re.compile(rf"[^\n]{{0,{PIECE - 1}}}\n|[^\n]{{1,{PIECE}}}")


def joined_pieces(lines: Iterable[str]) -> Iterator[str]:
    """Joins lines into pieces of at most PIECE characters."""
    piece = ""
    for line in lines:
        if len(piece) + len(line) > PIECE:
            yield piece
            piece = ""
        piece += line
    yield piece


def shortened(record: Record) -> Iterator[Record]:
    """Splits a long text into pieces, as a .txt file is split, and truncates a long chat."""
    if not isinstance(record, str):
        turns = list(_first_turns(record))
        yield ToolChat(turns, record.tools) if isinstance(record, ToolChat) else turns
    elif len(record) <= MAX_WHOLE:
        yield record
    else:
        lines = (match[0] for match in _LINE_OR_PIECE.finditer(record))
        yield from filter(str.strip, joined_pieces(lines))


def _first_turns(chat: list[Message]) -> Iterator[Message]:
    remaining = MAX_WHOLE
    for turn in chat:
        content = turn["content"]
        size = len(text_of(content))
        if size > remaining:
            truncated = content[:remaining] if isinstance(content, str) else _first_parts(content, remaining)
            yield turn | {"content": truncated}
            return
        yield turn
        remaining -= size


def _first_parts(parts: list[dict[str, Any]], remaining: int) -> list[dict[str, Any]]:
    kept = []
    for part in parts:
        kept.append(part | {"text": part["text"][:remaining]} if "text" in part else part)
        remaining -= len(part.get("text", ""))
        if remaining <= 0:
            break
    return kept
