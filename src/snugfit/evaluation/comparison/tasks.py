"""lm-eval's tasks on one model after another, with the share of the first one's score that each keeps."""

import math
import statistics
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

from snugfit.engine.api import Model
from snugfit.utils.errors import InputError

TaskScores = dict[str, dict[str, dict[str, float | None]]]  # by task and metric: score, stderr, kept and kept_stderr


class Tasks:
    def __init__(self, names: str | Sequence[str], include_path: Path | None, progress: bool, **options: Any) -> None:
        """Fetches their data now, so that a fault shows before any model is loaded."""
        if not find_spec("lm_eval"):
            raise InputError("--tasks needs lm-eval. Install snugfit with its `eval` extra.")
        from lm_eval.tasks import TaskManager

        if include_path and not include_path.is_dir():
            raise InputError(f"--include-path {include_path}: no such folder.")
        self.manager, self.progress, self.options = TaskManager(include_path=include_path), progress, options
        known = {name.lower(): name for name in self.manager.all_tasks} | {n: n for n in self.manager.all_tasks}
        words = (names if isinstance(names, str) else ",".join(names)).replace(",", " ").split()
        if unknown := [word for word in words if word not in known and word.lower() not in known]:
            raise InputError(f"--tasks: lm-eval has no {unknown[0]}. `lm_eval ls tasks` lists them.")
        self.names = list(dict.fromkeys(known.get(word) or known[word.lower()] for word in words))
        try:
            with redirect_stdout(sys.stderr):
                self.manager.load(self.names)
        except Exception as error:  # a task may load its data in any way
            cause = f"{type(error).__name__}: {error!s:.300}"
            raise InputError(f"lm-eval could not load the data of {', '.join(self.names)} ({cause}).") from error
        self.first: dict[str, Any] | None = None

    def score(self, model: Model) -> TaskScores:
        from lm_eval import simple_evaluate

        from snugfit.evaluation.comparison.harness import HarnessModel

        # Outside a repository, lm-eval's look at the working folder prints git's "fatal".
        with redirect_stdout(sys.stderr), patch("lm_eval.evaluator.get_git_commit_hash", create=True):
            harnessed = HarnessModel(model, self.progress)
            found = simple_evaluate(harnessed, tasks=self.names, task_manager=self.manager, **self.options)
        self.first = first = self.first or found
        # A group's own score stands for its tasks. A tag has none.
        hidden = {task for group, tasks in found["group_subtasks"].items() if _metrics(found, group) for task in tasks}
        shown = (task for task in found["results"] if task in self.names or task not in hidden)
        return {
            task: {m: _score(found, first, task, m) for m in metrics}
            for task in shown
            if (metrics := _metrics(found, task))
        }


def _metrics(found: dict[str, Any], task: str) -> list[str]:
    """Each is a name and a filter, such as exact_match,strict-match."""
    return [key for key in found["results"].get(task, ()) if "," in key and "_stderr," not in key]


def _score(found: dict[str, Any], first: dict[str, Any], task: str, metric: str) -> dict[str, float | None]:
    (name, _, filter), own = metric.partition(","), found["results"][task]
    score, original = _number(own[metric]), _number(first["results"][task][metric])
    result = {"score": score, "stderr": _number(own.get(f"{name}_stderr,{filter}")), "kept": None, "kept_stderr": None}
    if score is None or not original or original < 0 or not found["higher_is_better"].get(task, {}).get(name):
        return result
    result["kept"] = kept = score / original
    ours, theirs = (
        {s["doc_id"]: _number(s.get(name)) for s in run["samples"].get(task, ()) if s["filter"] == filter}
        for run in (found, first)
    )
    # Both answered the same problems, so the share is known better than either score.
    residuals = [a - kept * b for doc, a in ours.items() if a is not None and (b := theirs.get(doc)) is not None]
    if len(residuals) > 1 and abs(sum(residuals)) < 1e-6:  # otherwise the score is not their mean
        result["kept_stderr"] = statistics.stdev(residuals) / math.sqrt(len(residuals)) / original
    return result


def _number(value: Any) -> float | None:
    return float(value) if hasattr(value, "__float__") and math.isfinite(value) else None
