"""The encoding of a data file: the one its byte-order mark gives, or else UTF-8, or else Windows-1252."""

import logging
import re
from pathlib import Path

log = logging.getLogger(__name__)

_BLOCK = 2**18
# 256 bytes from the first that is not ASCII, and on to a place that is not within a character of UTF-8 or UTF-16.
_SAMPLE = re.compile(rb"[\x80-\xff].{0,255}+(?:.{1,4}+)*?(?![\x80-\xbf]|.?[\xdc-\xdf])", re.DOTALL)


def encoding_of(path: Path) -> str:
    sample = _sample(path)
    if not sample:
        return "utf-8"
    from bs4 import UnicodeDammit

    # It tries them in order. Detectors that go by statistics misread short files, even those in UTF-8.
    decoded = UnicodeDammit(sample, user_encodings=["utf-8", "windows-1252"])
    encoding = decoded.original_encoding or "utf-8"
    if not encoding.startswith("utf"):
        message = "%s: reading it as %s, which gives %.40r. If that is garbled, save the file as UTF-8."
        log.warning(message, path, encoding, decoded.unicode_markup)
    return encoding


def _sample(path: Path) -> bytes:
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            if not block.isascii() and (found := _SAMPLE.search(block + file.read(_BLOCK))):
                return found[0]
    return b""
