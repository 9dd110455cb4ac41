"""PEFT's rank_pattern and alpha_pattern: regular expressions from an untrusted file, which get bounded time."""

import math
import re
import time

import regex

from snugfit.utils.errors import InputError

_MAX_SECONDS = 5.0  # for all the matching of one option
_MAX_EXPRESSIONS = 4096
_MAX_CHARACTERS = 1024
_MAX_REPEATS = 1000  # counted repeats are unrolled as they are compiled
_PLAIN_NAME = re.compile(r"[\w.]+")


class Patterns:
    """The first pattern that matches a module's name, from one of its dots to its end, gives the value."""

    def __init__(self, values: dict[str, float], source: str) -> None:
        self._source = source
        self._values = list(values.values())
        self._seconds_left = _MAX_SECONDS
        # Some adapters list every module. Plain names are looked up, so that the time does not grow with the square.
        self._names: dict[str, int] = {}
        self._expressions: dict[int, regex.Pattern[str]] = {}
        for index, pattern in enumerate(values):
            if _PLAIN_NAME.fullmatch(pattern):
                self._names[pattern] = index
            else:
                self._expressions[index] = self._compile(pattern)

    def get(self, module: str, default: float) -> float:
        parts = module.split(".")
        endings = (".".join(parts[start:]) for start in range(len(parts)))
        matches = [self._names[ending] for ending in endings if ending in self._names]
        matches += [index for index, expression in self._expressions.items() if self._matches(expression, module)]
        return self._values[min(matches)] if matches else default

    def _compile(self, pattern: str) -> regex.Pattern[str]:
        if len(self._expressions) == _MAX_EXPRESSIONS or len(pattern) > _MAX_CHARACTERS or _repeats_often(pattern):
            raise InputError(f"{self._source} has too many or too large regular expressions, at {pattern!r:.100}.")
        try:
            re.compile(pattern)  # PEFT takes only this syntax
            return regex.compile(rf"(.*\.)?({pattern})$")
        except (re.error, regex.error, RecursionError) as error:
            raise InputError(f"{self._source} has {pattern!r:.100}, which is no regular expression: {error}.") from None

    def _matches(self, expression: regex.Pattern[str], module: str) -> bool:
        started = time.process_time()
        try:
            return expression.match(module, timeout=max(self._seconds_left, 0)) is not None
        except TimeoutError:
            raise InputError(f"{self._source} has regular expressions that take too long to match.") from None
        finally:
            self._seconds_left -= time.process_time() - started


def _repeats_often(pattern: str) -> bool:
    """Whether its counted repeats, if they were nested, would come to too many."""
    counts = [count for braces in re.findall(r"\{[^{}]*\}", pattern) for count in re.findall(r"\d+", braces)]
    return math.prod(max(1, int(count)) for count in counts) > _MAX_REPEATS
