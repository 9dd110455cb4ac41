"""From measurements to a verdict. docs/proof.md derives the limits."""

import math
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

import torch

from snugfit.layouts import Scheme
from snugfit.layouts.names import is_vision
from snugfit.model.skeleton import Skeleton
from snugfit.model.watch import FLOAT16_MAX
from snugfit.proof.measure import Measurements


@dataclass(frozen=True)
class Limits:
    kl: float
    block_error: float
    layer_error: float


LIMITS = {  # by the precision that a scheme has, in bits
    2: Limits(kl=4.0, block_error=1.0, layer_error=0.95),
    3: Limits(kl=2.0, block_error=0.85, layer_error=0.8),
    4: Limits(kl=1.0, block_error=0.7, layer_error=0.7),
    6: Limits(kl=0.2, block_error=0.35, layer_error=0.4),
    8: Limits(kl=0.03, block_error=0.15, layer_error=0.3),
}
# With no source to compare with: the share of a blind guess's loss, ln(vocabulary), that a model may reach.
CHANCE_LIMIT = 0.6
_TOY_WEIGHTS = 20_000_000  # in blocks; smaller models are test fixtures, and not expected to know language


@dataclass(frozen=True)
class Verdict:
    """Figures that need the source, or that are not finite, are None."""

    passed: bool
    problems: list[str]  # why it failed
    warnings: list[str]
    tokens: int
    kl: float | None  # mean KL(source, model) a token
    top1: float | None  # the share of tokens at which both prefer the same next token
    perplexity: float | None
    source_perplexity: float | None
    fp16_headroom: float | None  # 65504 over the largest activation
    block_errors: list[float | None]
    layer_errors: dict[str, float | None]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def judge(model: Skeleton, measured: Measurements, compared: bool, problems: list[str]) -> Verdict:
    """`problems` are those found already, without running the model."""
    problems = list(problems)
    warnings = model.catalog.warnings
    if model.unknown:
        warnings.append(f"{len(model.unknown)} stored tensors are not used: {', '.join(model.unknown[:5])}.")
    peak_layer, peak = max(measured.peaks.by_layer.items(), key=lambda item: item[1])
    if layer := measured.peaks.first_non_finite():
        problems.append(f"{layer} gives NaN or infinity.")
    elif peak > FLOAT16_MAX:
        overflow = f"{peak_layer} reaches {peak:.3g}, which overflows float16. Run the model in bfloat16."
        (problems if model.dtype == torch.float16 else warnings).append(overflow)

    if compared:
        problems += _distance_problems(model, measured)
    elif measured.loss > CHANCE_LIMIT * math.log(model.config.vocab_size):
        weights = sum(parameter.numel() for parameter in model.blocks.parameters())
        (problems if weights > _TOY_WEIGHTS else warnings).append(
            f"Perplexity is {_exp(measured.loss):,.0f}: the model does not predict this text. "
            "--against ORIGINAL finds the layer."
        )

    return Verdict(
        passed=not problems,
        problems=problems,
        warnings=warnings,
        tokens=measured.tokens,
        kl=_finite(max(measured.kl, 0.0)) if compared else None,
        top1=min(measured.top1, 1.0) if compared else None,
        perplexity=_finite(_exp(measured.loss)),
        source_perplexity=_finite(_exp(measured.source_loss)) if compared else None,
        fp16_headroom=FLOAT16_MAX / peak if 0 < peak < math.inf else None,
        block_errors=[_finite(error) for error in measured.block_errors],
        layer_errors={name: _finite(error) for name, error in measured.layer_errors.items()},
    )


def _distance_problems(model: Skeleton, measured: Measurements) -> list[str]:
    problems = []
    for name, error in measured.layer_errors.items():
        entry = model.entries[f"{name}.weight"]
        bits = _precision(entry.scheme, name in measured.pruned)
        if bits <= 3 and name in measured.after_own_keys:
            continue  # the softmax magnifies coarse queries and keys past any limit
        if not error <= (limit := LIMITS[bits].layer_error):
            problems.append(f"{entry.stem} is off by {error:.2f} times the source's output; the limit is {limit}.")
    if measured.image_error is not None:
        bits = min(_precision(entry.scheme, False) for name, entry in model.entries.items() if is_vision(name))
        if not measured.image_error <= (limit := LIMITS[bits].block_error):
            problems.append(
                f"The vision tower's output has an error of {measured.image_error:.2f}; the limit is {limit}."
            )
    bits = _model_precision(model, measured.pruned)
    limits, where = LIMITS[bits], f"The error grows most in {_where_error_grows(model, measured)}."
    if not measured.kl <= limits.kl:
        problems.append(f"KL to the source is {measured.kl:.3g}; the limit at {bits} bits is {limits.kl}. {where}")
    elif (error := max(measured.block_errors)) > limits.block_error:
        problems.append(
            f"A block's output has an error of {error:.2f}; the limit at {bits} bits is {limits.block_error}. {where}"
        )
    return problems


def _model_precision(model: Skeleton, pruned: set[str]) -> int:
    """That with the mean squared error of the layers that were changed. One coarse layer does not excuse them all."""
    sizes: Counter[int] = Counter()
    for name, entry in model.entries.items():
        if (is_pruned := name.removesuffix(".weight") in pruned) or entry.scheme:
            sizes[_precision(entry.scheme, is_pruned)] += math.prod(entry.shape)
    error = sum(size * 4 ** (8 - bits) for bits, size in sizes.items())
    return max(bits for bits in LIMITS if sizes.total() * 4 ** (8 - bits) >= error)


def _precision(scheme: Scheme | None, pruned: bool) -> int:
    """FP8 errs like 6-bit integers, and pruning half the weights like 2-bit ones. Rounded inputs cost a step."""
    bits = 2 if pruned else 8 if scheme is None else 6 if scheme.kind == "fp8" else scheme.bits
    if scheme and scheme.activations:
        bits = min(bits, 3 if scheme.kind.endswith("fp4") else 4 if scheme.activations == "static" else 6)
    return max(known for known in LIMITS if known <= bits)


def _where_error_grows(model: Skeleton, measured: Measurements) -> str:
    errors = [0.0, *(error if math.isfinite(error) else 1e30 for error in measured.block_errors)]
    if max(errors) < 0.01:
        return f"the final norm or {model.head_name}"
    return model.block_names[max(range(len(model.blocks)), key=lambda index: errors[index + 1] - errors[index])]


def _exp(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
