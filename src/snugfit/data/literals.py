"""Parses values that are stored as text, either in JSON or as Python prints them."""

import ast
import json
import re
import warnings
from typing import Any

from snugfit.utils.errors import InputError

MAX_PYTHON_OBJECTS = 10_000  # Python's parser takes kilobytes for each
_PYTHON_START = re.compile(r"\s*[\[{\s]+'")
_STRING = r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\""""
_NUMPY_SPELLING = re.compile(rf"(?P<string>{_STRING})|(?P<gap>(?<=\}})\s+(?=\{{))|array\(|,\s*dtype=\w+\)")


def parse_json(text: str, place: str, advice: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise InputError(f"{place}: the JSON is nested too deeply. Flatten the record.") from None
    except ValueError as error:
        # json's own line number would contradict the line of the file.
        cause = f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise InputError(f"{place}: not valid JSON ({cause}). {advice}") from None


def parse_literal(text: str, place: str) -> Any:
    """pandas' to_csv writes a list as Python prints it, or as NumPy does if it came from Parquet."""
    if not _PYTHON_START.match(text):
        return parse_json(text, place, "Write it as a JSON list of objects.")
    if text.count("{'") > MAX_PYTHON_OBJECTS:
        raise InputError(f"{place}: more than {MAX_PYTHON_OBJECTS:,} objects in Python's spelling. Write it as JSON.")
    try:
        with warnings.catch_warnings(action="ignore"):  # of unknown escapes
            return ast.literal_eval(_NUMPY_SPELLING.sub(_as_python, text.strip()))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise InputError(f"{place}: neither JSON nor a Python literal. Write it as a JSON list of objects.") from None


def _as_python(match: re.Match[str]) -> str:
    """Turns NumPy's spelling into Python's: strings stay, list items get commas, and `array(...)` is unwrapped."""
    if match["gap"]:
        return ", "
    return match["string"] or ""
