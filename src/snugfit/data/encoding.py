"""Detects a data file's encoding: that of its byte-order mark, or else UTF-8, or else one of Excel's code pages."""

import logging
import re
from pathlib import Path

log = logging.getLogger(__name__)

_BLOCK = 2**18
_FULL_SAMPLE = 256
_SAMPLE = re.compile(
    rb"[\x80-\xff].{0,255}+"  # 256 bytes from the first that is not ASCII
    rb"(?:(?:.{4}){0,1024}?(?=[\n ])|(?:.{1,4}+)*?)"  # on to a space if one is near, which ends a code page's character
    rb"(?![\x80-\xbf]|.?[\xdc-\xdf])",  # and never to within a character of UTF-8 or UTF-16
    re.DOTALL,
)
_OTHER_SCRIPT = re.compile(rb"[\x80-\xff]{5}")  # a whole word outside ASCII


def encoding_of(path: Path) -> str:
    sample = _sample(path)
    if not sample:
        return "utf-8"
    from bs4 import UnicodeDammit

    # UnicodeDammit tries these before its detector, which misreads short files in UTF-8 or in Latin letters.
    can_detect = len(sample) >= _FULL_SAMPLE or _OTHER_SCRIPT.search(sample)
    encodings = ["utf-8"] if can_detect else ["utf-8", "windows-1252"]
    decoded = UnicodeDammit(sample, user_encodings=encodings)
    encoding = decoded.original_encoding or "utf-8"
    if not encoding.startswith("utf"):
        message = "%s: reading it as %s, which gives %.40r. If that is garbled, save the file as UTF-8."
        log.warning(message, path, encoding, decoded.unicode_markup)
    return encoding


def _sample(path: Path) -> bytes:
    """Bytes from the first that is not ASCII, or nothing if the whole file is ASCII."""
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            if block.isascii():
                continue
            found = _SAMPLE.search(block + file.read(_BLOCK))
            if found:
                return found[0]
    return b""
