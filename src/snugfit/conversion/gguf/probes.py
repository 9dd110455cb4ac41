"""Texts on which two tokenizers are compared."""

import random

from snugfit.data import Message

ORDINARY = (
    "Hello world",
    "The quick brown fox, they said, jumps over 2 lazy dogs. Why? Nobody knows!",
    "I'm sure it's Ann's; we'd say they've won, you'll see. DON'T SHOUT, HE'S HERE",
    "def parseHTTPHeader(self, x_1):\n    if x_1 >= 0x1F:\n\t\treturn {'a': [1, 2]}  # ok\n",
    "<p>https://example.org/a/b?c=d&e=%20</p>\r\n// $5 + ~6 ^ `7` | @8 \\ *\n/* x */",
    "1 12 123 1234 12345 123456 1234567890 3.14159 1,000,000 2024-01-31 x86_64",
    "a  b   c    d     e        f" + " " * 19 + "g",
    "one\n\ntwo\n\n\nthree \n four\t\tfive\n  six  ",
    " a leading space",
    "   three of them",
    "\nnew line",
    "你好，世界。今天是2024年1月。こんにちは、カタカナ。안녕하세요",  # noqa: RUF001
    "Good 👍 luck 🎉🎉 👩\u200d💻 ✅",
    "Café naïve Über São Paulo, Ærø, “quoted” — …",
    "Привет, мир. Γειά σου. مرحبا नमस्ते สวัสดี",  # noqa: RUF001
    "x² ½ ﬁn\u00a0no break",
)
CHAT: list[Message] = [
    {"role": "user", "content": "What is 12 + 30?"},
    {"role": "assistant", "content": "It is 42."},
    {"role": "user", "content": "Thanks!\nAnd in words?"},
]
DECOMPOSED = "Cafe\u0301 nai\u0308ve"
MIXED_CASE = "приветМир caféÉclair"

# Samples of each character class that split patterns tell apart. MIXED_CASE covers cased letters outside ASCII.
_CHARACTERS = list("abstAZ019'.,/(_-+$<|\t\r\n   中あ가٣²。€😀\u0301\u00a0")
_ATOMS = [*_CHARACTERS, "the", "HTTP", "'s", "'LL", "'re", "12345", "  ", "\n\n"]


def shuffled_texts(count: int = 400) -> list[str]:
    """Texts that put characters of every class side by side, which prose seldom does."""
    rng = random.Random(0)
    return ["".join(rng.choices(_ATOMS, k=12)) for _ in range(count)]


def around(token: str) -> str:
    """A text with the token inside a word, between spaces, and on a line of its own."""
    return f"a{token}b  {token}  c\n{token}\nd"
