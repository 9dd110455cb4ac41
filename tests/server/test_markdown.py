"""A model's Markdown as HTML, judged by an HTML parser."""

import pytest
from bs4 import BeautifulSoup
from hypothesis import given, settings
from hypothesis import strategies as st

from snugfit.server.markdown import render_blocks
from snugfit.utils.errors import InputError

PIECES = [
    *"\n\r `*_|->#[]()<\"'\\", "\n\n", "```", "1. ", "- ", "    ", "a|b\n:-|-:\n", "![a](http://example.test/a.png)",
    "<script>", "<img src=x onerror=alert(1)>", "[a](javascript:alert(1))", "[a](JaVa&#115;cript:x)", "[a](/plan)",
    "<data:text/html,x>", "[a](data:image/png;base64,AA)", "[a](//example.test)", '[a](https://example.test "\\" x=")',
    "[a]: https://example.test\n", "[a]", '```" onclick="x\n',
]  # fmt: skip
TAGS = "p br hr h1 h2 h3 h4 h5 h6 ul ol li blockquote pre code em strong s a table thead tbody tr th td"


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=20).map("".join))
def test_no_text_makes_an_image_a_script_a_style_or_an_unsafe_link(text):
    for block in render_blocks(text):
        for element in BeautifulSoup(block["html"], "html.parser").find_all():
            assert element.name in TAGS.split()
            assert set(element.attrs) <= {"class", "href", "title", "target", "rel", "start"}
            if element.name == "a":
                assert element["href"].startswith(("http://", "https://")) and "noreferrer" in element["rel"]


def test_each_block_has_the_line_where_it_starts():
    blocks = render_blocks("\n# a\r\n- b\n\n  c\n\n```\n\n```\nd")
    assert [(block["line"], block["html"][:3]) for block in blocks] == [(1, "<h1"), (2, "<ul"), (6, "<pr"), (9, "<p>")]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("|a" * 200 + "\n" + "|-" * 200 + "\n" + "b\n" * 200, "too many paragraphs, items or cells"),
        ("> " * 200 + "lost", "too deeply"),
    ],
    ids=["padded table", "nesting"],
)
def test_a_small_text_that_would_grow_huge_or_lose_words_is_refused(text, reason):
    with pytest.raises(InputError, match=reason):
        render_blocks(text)


@pytest.mark.parametrize("text", ["&" * 60_000, "> " * 60 + "a\n" * 30_000], ids=["marks", "lazy lines"])
def test_parsing_ends_at_its_deadline(text, monkeypatch):
    monkeypatch.setattr("snugfit.server.markdown.MAX_CPU_SECONDS", 0.005)
    with pytest.raises(InputError, match="too long"):
        render_blocks(text)
