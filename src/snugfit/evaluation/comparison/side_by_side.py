"""`snugfit.eval`. One model is in memory at a time, within the plan."""

import logging
import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from snugfit.architectures.meta_model import MetaModel
from snugfit.config.settings import Settings
from snugfit.conversion.inspection import inspect
from snugfit.data.records import require_data
from snugfit.data.windows import Window
from snugfit.engine.api import Model
from snugfit.engine.loading import load_engine, open_meta_model
from snugfit.evaluation.comparison.predictions import HALF_BYTES, FirstLogits, Predictions
from snugfit.evaluation.comparison.tasks import Tasks, TaskScores
from snugfit.evaluation.verification.text import built_in_windows, data_windows
from snugfit.utils.errors import DoesNotFitError, InputError, require_min
from snugfit.utils.machine import free_disk, return_freed_memory, torchrun_size
from snugfit.utils.progress import progress_bar
from snugfit.utils.units import format_size

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
_DEFAULT_SAMPLES, _DEFAULT_SEQ_LEN = 32, 512


@dataclass(frozen=True)
class Scores:
    """Of one model. Those that compare it with the first are None if its tokens are others."""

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
    top1: float | None = None  # the share of tokens at which both prefer the same next token
    top1_stderr: float | None = None


@dataclass(frozen=True)
class Comparison:
    models: list[Scores]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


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
    progress: bool = True,
    **memory: Any,
) -> Comparison:
    """Perplexity, distance from the first model, and lm-eval's tasks. It takes the memory options of `load`."""
    names = [models] if isinstance(models, str | os.PathLike) else list(models)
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
    meta_models = list(map(open_meta_model, names))
    length = min(
        seq_len or _DEFAULT_SEQ_LEN, config.cache.max_model_len or math.inf, *(own.max_model_len for own in meta_models)
    )
    if seq_len and length < seq_len:
        log.warning("--seq-len %d is more than the context, so %d is used.", seq_len, length)
    if not data:
        log.warning("The built-in text is short. --data gives figures with smaller errors.")
    texts = [
        _windows(meta_model, data, data_column, samples or _DEFAULT_SAMPLES, int(length)) for meta_model in meta_models
    ]
    options: dict[str, Any] = {"limit": limit, "num_fewshot": num_fewshot, "apply_chat_template": apply_chat_template}
    suite = (
        Tasks(tasks, Path(include_path).expanduser() if include_path else None, progress, **options) if tasks else None
    )

    with ExitStack() as exit_stack:
        first = (
            _room_for_logits(meta_models[0], texts[0], config.device.disk_folder, exit_stack)
            if texts[0] in texts[1:]
            else None
        )
        folders, scores = [meta_model.checkpoint.folder for meta_model in meta_models], list[Scores]()
        del meta_models
        for name, folder, windows in zip(map(str, names), folders, texts, strict=True):
            if windows != texts[0]:
                log.warning(
                    "%s makes other tokens of the text than %s, so they cannot be compared on it.", name, names[0]
                )
            predictions = (
                Predictions(against=first if windows == texts[0] else None) if scores else Predictions(keep=first)
            )
            with Model(load_engine(folder, config)) as model:
                with progress_bar(f"Reading with model {len(scores) + 1}", progress) as update:
                    predictions.make(model._prompts, windows, update)
                scores.append(_scores(name, folder, predictions, suite.score(model) if suite else {}, not scores))
            return_freed_memory()
    return Comparison(scores)


def _windows(
    meta_model: MetaModel, data: PathLike | None, column: str | None, samples: int, length: int
) -> list[Window]:
    if data:
        return data_windows(meta_model, data, samples * length, length, column)
    return built_in_windows(meta_model, length=length)


def _room_for_logits(meta_model: MetaModel, windows: list[Window], folder: Path, exit_stack: ExitStack) -> FirstLogits:
    width = meta_model.config.vocab_size
    if (size := sum(map(len, windows)) * width * HALF_BYTES) > (free := free_disk(folder)):
        raise DoesNotFitError(
            f"The first model's logits need {format_size(size)} in {folder}, and {format_size(free)} is free. "
            "Use fewer --samples, or set XDG_CACHE_HOME."
        )
    folder.mkdir(parents=True, exist_ok=True)
    return FirstLogits(exit_stack.enter_context(TemporaryFile(dir=folder)), width)


def _scores(name: str, folder: Path, predictions: Predictions, tasks: TaskScores, is_first: bool) -> Scores:
    loss, kl, agreement, found = predictions.loss, predictions.kl, predictions.agreement, inspect(folder)
    perplexity = math.exp(min(loss.mean, 700))
    own = name, found.bytes, found.bits_per_weight, loss.tokens, perplexity, loss.stderr and perplexity * loss.stderr
    if is_first:
        return Scores(*own, tasks, kl=0.0, kl_stderr=0.0, kl_p99=0.0, top1=1.0, top1_stderr=0.0)
    if not kl.tokens:
        return Scores(*own, tasks)
    return Scores(*own, tasks, max(kl.mean, 0.0), kl.stderr, kl.percentile(0.99), agreement.mean, agreement.stderr)
