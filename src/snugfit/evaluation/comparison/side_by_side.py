"""`snugfit.eval`. One model is in memory at a time, within the plan."""

import logging
import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.locate import references
from snugfit.config.engine_config import EngineConfig
from snugfit.config.settings import Settings
from snugfit.conversion.inspection import inspect
from snugfit.data.records import require_data
from snugfit.data.windows import Window
from snugfit.engine.api import Model
from snugfit.engine.loading import load_engine, open_meta_model
from snugfit.evaluation.comparison.predictions import FLOAT16_BYTES, Predictions, ReferenceLogits
from snugfit.evaluation.comparison.tasks import Tasks, TaskScores
from snugfit.evaluation.verification.text import built_in_windows, data_windows
from snugfit.utils.errors import DoesNotFitError, InputError, require_min
from snugfit.utils.machine import free_disk, return_freed_memory, torchrun_size
from snugfit.utils.progress import progress_bar
from snugfit.utils.units import format_size

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
_DEFAULT_SAMPLES = 32
_DEFAULT_SEQ_LEN = 512


@dataclass(frozen=True)
class Scores:
    """One model's scores. Those that compare it with the first model are None if the two tokenize differently."""

    name: str
    bytes: int
    bits_per_weight: float
    tokens: int
    perplexity: float
    perplexity_stderr: float | None
    tasks: TaskScores
    kl: float | None = None  # mean KL(first, this) a token
    kl_stderr: float | None = None
    kl_p99: float | None = None
    top1: float | None = None  # the fraction of tokens at which both prefer the same next token
    top1_stderr: float | None = None


@dataclass(frozen=True)
class Comparison:
    models: list[Scores]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class _Candidate:
    """One of the models that are compared."""

    name: str
    folder: Path
    windows: list[Window]  # the text, as this model tokenizes it


def eval(
    models: PathLike | Sequence[PathLike],
    *,
    data: PathLike | None = None,
    data_column: str | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    tasks: str | Sequence[str] = (),
    limit: int | None = None,
    num_fewshot: int | None = None,
    apply_chat_template: bool = False,
    include_path: PathLike | None = None,
    revision: str | None = None,
    base_model: PathLike | None = None,
    progress: bool = True,
    **memory: Any,
) -> Comparison:
    """Perplexity, distance from the first model, and lm-eval's tasks. It takes the memory options of `load`."""
    names = [models] if isinstance(models, str | os.PathLike) else list(models)
    names = references(names, revision, base_model)
    require_min(1, samples=samples, limit=limit)
    require_min(3, seq_len=seq_len)
    require_min(0, num_fewshot=num_fewshot)
    if not names or (len(names) > 1 and torchrun_size() > 1):
        raise InputError("Give a MODEL or more. Under torchrun give one, as the other ranks end with it.")
    require_data(data, data_column)
    if not data and (samples or seq_len):
        raise InputError("--samples and --seq-len need --data.")
    if not tasks and (limit or num_fewshot is not None or apply_chat_template or include_path):
        raise InputError("--limit, --num-fewshot, --apply-chat-template and --include-path need --tasks.")

    memory.setdefault("round_activations", True)
    config = Settings(**memory).resolve()
    require_min(3, max_model_len=config.cache.max_model_len)
    if config.model.load_in_bits:
        log.warning("Size and bits are those of the files, before --load-in-%dbit.", config.model.load_in_bits)

    meta_models = [open_meta_model(name) for name in names]
    length = _window_length(seq_len, config.cache.max_model_len, meta_models)
    if data:
        tokens = (samples or _DEFAULT_SAMPLES) * length
        texts = [data_windows(meta_model, data, tokens, length, data_column) for meta_model in meta_models]
    else:
        log.warning("The built-in text is short. --data gives figures with smaller errors.")
        texts = [built_in_windows(meta_model, length=length) for meta_model in meta_models]
    candidates = [
        _Candidate(str(name), meta_model.checkpoint.folder, windows)
        for name, meta_model, windows in zip(names, meta_models, texts, strict=True)
    ]

    suite = None
    if tasks:
        suite = Tasks(
            tasks,
            Path(include_path).expanduser() if include_path else None,
            progress,
            limit=limit,
            num_fewshot=num_fewshot,
            apply_chat_template=apply_chat_template,
        )

    with ExitStack() as exit_stack:
        reference = None
        if texts[0] in texts[1:]:
            vocab_size = meta_models[0].config.vocab_size
            reference = _open_reference_logits(vocab_size, texts[0], config.device.disk_folder, exit_stack)
        del meta_models
        return _compare(candidates, config, reference, suite, progress)


def _window_length(seq_len: int | None, max_model_len: int | None, meta_models: list[MetaModel]) -> int:
    length = min(seq_len or _DEFAULT_SEQ_LEN, *(meta_model.max_model_len for meta_model in meta_models))
    if max_model_len:
        length = min(length, max_model_len)
    if seq_len and length < seq_len:
        log.warning("--seq-len %d is more than the context, so %d is used.", seq_len, length)
    return int(length)


def _open_reference_logits(
    vocab_size: int, windows: list[Window], folder: Path, exit_stack: ExitStack
) -> ReferenceLogits:
    size = sum(map(len, windows)) * vocab_size * FLOAT16_BYTES
    free = free_disk(folder)
    if size > free:
        raise DoesNotFitError(
            f"The first model's logits need {format_size(size)} in {folder}, and {format_size(free)} is free. "
            "Use fewer --samples, or set XDG_CACHE_HOME."
        )
    folder.mkdir(parents=True, exist_ok=True)
    return ReferenceLogits(exit_stack.enter_context(TemporaryFile(dir=folder)), vocab_size)


def _compare(
    candidates: list[_Candidate],
    config: EngineConfig,
    reference: ReferenceLogits | None,
    suite: Tasks | None,
    progress: bool,
) -> Comparison:
    """Loads and scores the models one after another. The first writes the reference logits, and the rest read them."""
    first = candidates[0]
    scores = []
    for number, candidate in enumerate(candidates, 1):
        if candidate is first:
            predictions = Predictions(save_to=reference)
        elif candidate.windows == first.windows:
            predictions = Predictions(reference=reference)
        else:
            message = "%s makes other tokens of the text than %s, so they cannot be compared on it."
            log.warning(message, candidate.name, first.name)
            predictions = Predictions()
        with Model(load_engine(candidate.folder, config)) as model:
            with progress_bar(f"Reading with model {number}", progress) as update:
                predictions.run(model._prompts, candidate.windows, update)
            task_scores = suite.score(model) if suite else {}
            scores.append(_scores(candidate, predictions, task_scores, is_first=candidate is first))
        return_freed_memory()
    return Comparison(scores)


def _scores(candidate: _Candidate, predictions: Predictions, task_scores: TaskScores, is_first: bool) -> Scores:
    inspection = inspect(candidate.folder)
    loss = predictions.loss
    loss_stderr = loss.stderr
    perplexity = math.exp(min(loss.mean, 700))
    scores = Scores(
        name=candidate.name,
        bytes=inspection.bytes,
        bits_per_weight=inspection.bits_per_weight,
        tokens=loss.tokens,
        perplexity=perplexity,
        perplexity_stderr=None if loss_stderr is None else perplexity * loss_stderr,
        tasks=task_scores,
    )
    if is_first:
        return replace(scores, kl=0.0, kl_stderr=0.0, kl_p99=0.0, top1=1.0, top1_stderr=0.0)
    if not predictions.kl.tokens:
        return scores
    return replace(
        scores,
        kl=max(predictions.kl.mean, 0.0),
        kl_stderr=predictions.kl.stderr,
        kl_p99=predictions.kl.quantile(0.99),
        top1=predictions.agreement.mean,
        top1_stderr=predictions.agreement.stderr,
    )
