"""lm-eval's tasks on one model after another, with the fraction of the first one's score that each keeps."""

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
Results = dict[str, Any]  # what lm-eval returns for one model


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
        """Loads the tasks' data now, so that an error shows before any model is loaded."""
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
        self.names = _resolve_names(names, self.manager.all_tasks)
        try:
            with redirect_stdout(sys.stderr):
                self.manager.load(self.names)
        except Exception as error:  # a task may load its data in any way
            cause = f"{type(error).__name__}: {error!s:.300}"
            raise InputError(f"lm-eval could not load the data of {', '.join(self.names)} ({cause}).") from error
        self.baseline: Results | None = None  # the first model's

    def score(self, model: Model) -> TaskScores:
        with redirect_stdout(sys.stderr):
            results = self._evaluate(model)
        if self.baseline is None:
            self.baseline = results

        # A group's score stands for its tasks. A tag has no score, so its tasks are shown.
        summarized = set()
        for group, subtasks in results["group_subtasks"].items():
            if _metrics(results, group):
                summarized.update(subtasks)

        scores = {}
        for task in results["results"]:
            metrics = _metrics(results, task)
            if metrics and (task in self.names or task not in summarized):
                scores[task] = {metric: _metric_scores(results, self.baseline, task, metric) for metric in metrics}
        return scores

    def _evaluate(self, model: Model) -> Results:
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


def _resolve_names(names: str | Sequence[str], all_tasks: list[str]) -> list[str]:
    """lm-eval's spelling of each task, once. The names may be in any case, and separated by commas or spaces."""
    known = {name.lower(): name for name in all_tasks} | {name: name for name in all_tasks}
    text = names if isinstance(names, str) else ",".join(names)
    resolved = []
    for word in text.replace(",", " ").split():
        name = known.get(word) or known.get(word.lower())
        if name is None:
            raise InputError(f"--tasks: lm-eval has no {word}. `lm_eval ls tasks` lists them.")
        if name not in resolved:
            resolved.append(name)
    return resolved


def _metrics(results: Results, task: str) -> list[str]:
    """The keys of a task's scores. Each is a metric's name and a filter's, such as exact_match,strict-match."""
    return [key for key in results["results"].get(task, ()) if "," in key and "_stderr," not in key]


def _metric_scores(results: Results, baseline: Results, task: str, metric: str) -> dict[str, float | None]:
    name, _, filter_name = metric.partition(",")
    task_results = results["results"][task]
    score = _finite_number(task_results[metric])
    stderr = _finite_number(task_results.get(f"{name}_stderr,{filter_name}"))
    scores = {"score": score, "stderr": stderr, "kept": None, "kept_stderr": None}

    baseline_score = _finite_number(baseline["results"][task][metric])
    higher_is_better = results["higher_is_better"].get(task, {}).get(name)
    if score is None or baseline_score is None or baseline_score <= 0 or not higher_is_better:
        return scores
    kept = score / baseline_score
    scores["kept"] = kept

    # Both models answered the same problems, so the ratio is known better than either score.
    values = _values_by_document(results, task, name, filter_name)
    baseline_values = _values_by_document(baseline, task, name, filter_name)
    residuals = []
    for doc_id, value in values.items():
        baseline_value = baseline_values.get(doc_id)
        if value is not None and baseline_value is not None:
            residuals.append(value - kept * baseline_value)
    if len(residuals) > 1 and abs(sum(residuals)) < 1e-6:  # otherwise the score is not the mean of the values
        scores["kept_stderr"] = statistics.stdev(residuals) / math.sqrt(len(residuals)) / baseline_score
    return scores


def _values_by_document(results: Results, task: str, name: str, filter_name: str) -> dict[int, float | None]:
    samples = results["samples"].get(task, ())
    return {sample["doc_id"]: _finite_number(sample.get(name)) for sample in samples if sample["filter"] == filter_name}


def _finite_number(value: Any) -> float | None:
    return float(value) if hasattr(value, "__float__") and math.isfinite(value) else None
