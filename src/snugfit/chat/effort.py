"""Turns a request's `reasoning_effort` into a template's variables, or into a budget where it has no levels."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from snugfit.chat.probes import QUESTION, THINKING_SWITCHES, Render
from snugfit.utils.errors import InputError

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

EFFORTS: tuple[str, ...] = get_args(Effort)
_COMMON_EFFORTS = ("low", "medium", "high")
_BUDGETS = {"none": 0, "minimal": 512, "low": 2048, "medium": 8192}


@dataclass(frozen=True)
class EffortLevels:
    levels: tuple[str, ...]  # that the template knows

    @classmethod
    def of(cls, render: Render, source: str) -> "EffortLevels":
        switches = dict.fromkeys(THINKING_SWITCHES, True)
        prompts = {level: render([QUESTION], True, reasoning_effort=level, **switches) for level in EFFORTS}
        if len(set(prompts.values())) == 1:
            return cls(())
        # A template may write any word that it is given, and its model knows only the common ones.
        known = [level for level in EFFORTS if level in _COMMON_EFFORTS or _is_quoted_in(source, level)]
        return cls(tuple(level for level in known if prompts[level]))

    def variables(self, effort: str) -> dict[str, Any]:
        """The level is the template's nearest, or the higher of two."""
        if effort not in EFFORTS:
            raise InputError(f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {effort!r}.")
        variables: dict[str, Any] = dict.fromkeys(THINKING_SWITCHES, effort != "none")
        levels = [level for level in reversed(self.levels) if level != "none" or effort == "none"]
        if levels:
            wanted = EFFORTS.index(effort)
            variables["reasoning_effort"] = min(levels, key=lambda level: abs(EFFORTS.index(level) - wanted))
        return variables

    def budget(self, effort: str) -> int | None:
        if self.levels and effort != "none":
            return None
        return _BUDGETS.get(effort)


def _is_quoted_in(source: str, word: str) -> bool:
    return f'"{word}"' in source or f"'{word}'" in source
