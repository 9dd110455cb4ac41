"""Results go to standard output, and all else to standard error. Both are cleaned of control characters."""

import json
import logging
import os
import re
import sys
from typing import Any

from snugfit.utils.machine import torchrun_size

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def is_first_rank() -> bool:
    """Under torchrun, only the first rank prints."""
    return os.environ.get("RANK", "0") == "0" or torchrun_size() == 1


def printable(text: str) -> str:
    """The text without the characters that a terminal would take as commands."""
    return _CONTROL.sub("", text)


def say(message: str, end: str = "\n") -> None:
    """Prints a message to standard error."""
    print(printable(message), end=end, file=sys.stderr, flush=True)


def show(result: str, end: str = "\n") -> None:
    """Prints a result to standard output."""
    print(printable(result), end=end, flush=True)


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, allow_nan=False), flush=True)


class NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"note: {record.getMessage()}")
