"""lm-eval's tasks on one model after another, with the share of the first one's score that each keeps."""

import math
import random
import statistics
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snugfit.engine.api import Model
from snugfit.utils.errors import InputError

TaskScores = dict[str, dict[str, dict[str, float | None]]]  # by task and metric: score, stderr, kept and kept_stderr


class Tasks:
    def __init__(
        self,
        names: str | Sequence[str],
        include_path: Path | None,
        progress: bool,
        *,
        limit: int | None,
        num_fewshot: int | None,
        apply_chat_template: bool,
    ) -> None:
        """Fetches their data now, so that a fault shows before any model is loaded."""
        if not find_spec("lm_eval"):
            raise InputError("--tasks needs lm-eval. Install snugfit with its `eval` extra.")
        from lm_eval.tasks import TaskManager

        if include_path and not include_path.is_dir():
            raise InputError(f"--include-path {include_path}: no such folder.")
        self.manager = TaskManager(include_path=include_path)
        self.progress = progress
        self.limit = limit
        self.num_fewshot = num_fewshot
        self.apply_chat_template = apply_chat_template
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
        with redirect_stdout(sys.stderr):
            found = self._evaluate(model)
        self.first = first = self.first or found
        # A group's own score stands for its tasks. A tag has none.
        hidden = {task for group, tasks in found["group_subtasks"].items() if _metrics(found, group) for task in tasks}
        shown = (task for task in found["results"] if task in self.names or task not in hidden)
        return {
            task: {m: _score(found, first, task, m) for m in metrics}
            for task in shown
            if (metrics := _metrics(found, task))
        }

    def _evaluate(self, model: Model) -> dict[str, Any]:
        """Does what lm-eval's `simple_evaluate` does, with its seeds and defaults, so that the scores are the same.

        That function also runs git to record a commit, which prints "fatal" outside a repository.
        """
        from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
        from lm_eval.evaluator import evaluate

        from snugfit.evaluation.comparison.harness import HarnessModel

        lm = HarnessModel(model, self.progress)
        random.seed(DEFAULT_RANDOM_SEED)
        np.random.seed(DEFAULT_OTHER_SEED)
        torch.manual_seed(DEFAULT_OTHER_SEED)
        task_dict = self.manager.load(self.names)
        for task in task_dict["tasks"].values():
            task.set_config(key="num_fewshot", value=self._num_fewshot(task))
            task.set_fewshot_seed(seed=DEFAULT_OTHER_SEED)
        return evaluate(
            lm=lm,
            task_dict=task_dict,
            limit=self.limit,
            apply_chat_template=self.apply_chat_template,
            fewshot_as_multiturn=True,
        )

    def _num_fewshot(self, task: Any) -> int:
        """As in lm-eval, a task whose config says 0 stays zero-shot whatever --num-fewshot says."""
        configured = task.get_config("num_fewshot")
        if self.num_fewshot is None or configured == 0:
            return configured or 0
        return self.num_fewshot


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
