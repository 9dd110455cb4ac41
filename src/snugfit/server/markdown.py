"""A model's Markdown as HTML that is safe to show: no tags of its own, no images, and only web and mail links."""

from itertools import pairwise
from typing import TypedDict

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.token import Token

from snugfit.utils.errors import InputError

MAX_CHARACTERS = 2**16
MAX_TOKENS = 30_000  # the parser's: three for a paragraph or a table's cell


class Block(TypedDict):
    line: int  # where it starts in the text, from 0
    html: str


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))


def _check_tokens(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """A rule that matches nothing. Short rows are padded, so a small text can make a table of millions of cells."""
    if len(state.tokens) > MAX_TOKENS:
        raise InputError("The text has too many paragraphs, items or cells to render.")
    return False


# Without link references, a block renders the same alone as in its text, and the page can send only the last ones.
_parser = _Parser("js-default", {"html": False, "breaks": True}).disable(["image", "reference"])
_parser.block.ruler.before("table", "limit", _check_tokens, {"alt": ["blockquote"]})  # these also run for each row


def render_blocks(text: str) -> list[Block]:
    """Each top-level block of the text, as one element."""
    tokens = _parser.parse(text)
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
