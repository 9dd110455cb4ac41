"""A model's Markdown as HTML that is safe to show: no tags of its own, no images, and only web and mail links."""

import time
from itertools import pairwise
from typing import TypedDict

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from snugfit.utils.errors import InputError

MAX_CHARACTERS = 2**16
MAX_TOKENS = 30_000  # the parser's: three for a paragraph or a table's cell, and one for a mark
MAX_LEVEL = 64  # of nesting. The parser drops what lies below 100.
MAX_CPU_SECONDS = 1.0


class Block(TypedDict):
    line: int  # where it starts in the text, from 0
    html: str


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))


def _check_limits(state: StateBlock | StateInline, *_: int) -> bool:
    """A rule that matches nothing. The parser tries it first, at each line and each mark."""
    if len(state.tokens) > MAX_TOKENS:  # short rows are padded, so a small table can have millions of cells
        raise InputError("The text has too many paragraphs, items or cells to render.")
    if state.level > MAX_LEVEL:
        raise InputError("The text is nested too deeply to render.")
    if time.thread_time() > state.env["deadline"]:
        raise InputError("The text takes too long to render.")
    return False


# Without link references, a block renders the same alone as in its text, and the page can send only the last ones.
_parser = _Parser("js-default", {"html": False, "breaks": True}).disable(["image", "reference"])
_parser.block.ruler.before("table", "limit", _check_limits, {"alt": ["paragraph", "blockquote"]})
_parser.inline.ruler.before("text", "limit", _check_limits)


def render_blocks(text: str) -> list[Block]:
    """Each top-level block of the text, as one element."""
    tokens = _parser.parse(text, {"deadline": time.thread_time() + MAX_CPU_SECONDS})
    for token in tokens:
        _adapt_to_page(token)
    lines = {index: token.map[0] for index, token in enumerate(tokens) if token.level == 0 and token.map}
    return [
        Block(line=lines[start], html=_parser.renderer.render(tokens[start:end], _parser.options, {}))
        for start, end in pairwise([*lines, len(tokens)])
    ]


def _adapt_to_page(token: Token) -> None:
    if "style" in token.attrs:  # a cell's alignment. The page's policy allows no inline style.
        token.attrs["class"] = str(token.attrs.pop("style")).replace("text-align:", "align-")
    for child in token.children or []:
        if child.type == "link_open":
            child.attrs.update(target="_blank", rel="noopener noreferrer")
