"""From measurements to a verdict."""

import math
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

import torch

from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.record import KL_CEILING
from snugfit.evaluation.verification.answers import GreedyAnswer
from snugfit.evaluation.verification.findings import Findings
from snugfit.evaluation.verification.gguf_source import stored_scheme
from snugfit.evaluation.verification.limits import (
    FLOAT_LIMIT,
    LAYERWISE_LIMIT,
    LIMITS,
    RANDOM_LOSS_LIMIT,
    model_precision,
    precision,
)
from snugfit.evaluation.verification.measure import Measurements
from snugfit.model.activation_peaks import FLOAT16_MAX

_TOY_WEIGHTS = 20_000_000  # in blocks; smaller models are test fixtures, and not expected to know language


@dataclass(frozen=True)
class Verdict:
    """Figures that need the source, or that are not finite, are None."""

    passed: bool
    problems: list[str]  # why it failed
    warnings: list[str]
    tokens: int
    kl: float | None  # mean KL(source, model) a token
    top1: float | None  # the fraction of tokens at which both prefer the same next token
    perplexity: float | None
    source_perplexity: float | None
    fp16_headroom: float | None  # 65504 over the largest activation
    block_errors: list[float | None]
    layer_errors: dict[str, float | None]
    answers: list[dict[str, Any]]  # greedy ones: question, text, tokens, ends and loops

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def verdict_of(measured: Measurements, compared: bool, answers: list[GreedyAnswer], findings: Findings) -> Verdict:
    peak = max(measured.peaks.by_layer.values())
    return Verdict(
        passed=not findings.problems,
        problems=findings.problems,
        warnings=findings.warnings,
        tokens=measured.tokens,
        kl=_finite(max(measured.kl, 0.0)) if compared else None,
        top1=min(measured.top1, 1.0) if compared else None,
        perplexity=_finite(_exp(measured.loss)),
        source_perplexity=_finite(_exp(measured.source_loss)) if compared else None,
        fp16_headroom=FLOAT16_MAX / peak if 0 < peak < math.inf else None,
        block_errors=[_finite(error) for error in measured.block_errors],
        layer_errors={name: _finite(error) for name, error in measured.layer_errors.items()},
        answers=[asdict(answer) for answer in answers],
    )


def unmeasured_verdict(findings: Findings) -> Verdict:
    """For a checkpoint whose files have failed it, and that cannot be run."""
    return Verdict(
        passed=False,
        problems=findings.problems,
        warnings=findings.warnings,
        tokens=0,
        kl=None,
        top1=None,
        perplexity=None,
        source_perplexity=None,
        fp16_headroom=None,
        block_errors=[],
        layer_errors={},
        answers=[],
    )


def is_toy(model: MetaModel) -> bool:
    return sum(parameter.numel() for parameter in model.blocks.parameters()) <= _TOY_WEIGHTS


def knows_language(model: MetaModel, loss: float) -> bool:
    uniform_loss = math.log(model.config.vocab_size)
    return not loss > RANDOM_LOSS_LIMIT * uniform_loss  # a NaN passes here, and is reported by judge_run


def judge_run(model: MetaModel, measured: Measurements, findings: Findings) -> None:
    """Adds the findings that need no source: NaN, float16 overflow, and a layerwise pass that is wrong."""
    peak_layer, peak = max(measured.peaks.by_layer.items(), key=lambda item: item[1])
    non_finite_layer = measured.peaks.first_non_finite()
    if non_finite_layer:
        findings.problems.append(f"{non_finite_layer} gives NaN or infinity.")
    elif peak > FLOAT16_MAX:
        overflow = f"{peak_layer} reaches {peak:.3g}, which overflows float16. Run the model in bfloat16."
        if model.dtype == torch.float16:
            findings.problems.append(overflow)
        else:
            findings.warnings.append(overflow)
    if measured.layerwise_error > LAYERWISE_LIMIT:
        findings.problems.append(
            f"snugfit cannot calibrate or verify {model.model.config.model_type}: run one block at a time, its logits "
            f"are off by {measured.layerwise_error:.2f} from those of its own forward."
        )


def judge_loss(model: MetaModel, measured: Measurements, findings: Findings) -> None:
    if knows_language(model, measured.loss):
        return
    finding = (
        f"Perplexity is {_exp(measured.loss):,.0f}: the model does not predict this text. "
        "--against ORIGINAL finds the layer."
    )
    if is_toy(model):
        findings.warnings.append(finding)
    else:
        findings.problems.append(finding)


def damaged_parts(model: MetaModel, measured: Measurements) -> list[str]:
    """Layers and tensors that are further from the source's than their scheme explains. A NaN is past any limit."""
    problems = []
    for name, error in measured.layer_errors.items():
        entry = model.entries[f"{name}.weight"]
        limit = LIMITS[precision(stored_scheme(model, entry), name in measured.pruned)].layer_error
        if not error <= limit:
            problems.append(f"{entry.stem} is off by {error:.2f} times the source's output; the limit is {limit}.")
    for name, error in measured.tensor_errors.items():
        entry = model.entries[name]
        scheme = stored_scheme(model, entry)
        limit = LIMITS[precision(scheme)].layer_error if scheme else FLOAT_LIMIT
        if not error <= limit:
            problems.append(f"{entry.name} differs from the source's by {error:.2g} at worst; the limit is {limit}.")
    # AutoAWQ leaves routers out of its folds, which costs about what its rounding does.
    limit = LIMITS[model_precision(model, measured.pruned)].layer_error
    for name, error in measured.router_errors.items():
        if not error <= limit:
            stem = model.entries[name].stem
            problems.append(f"{stem} is off by {error:.2f} times the source's output; the limit is {limit}.")
    if measured.image_error is not None:
        bits = min(precision(entry.scheme) for name, entry in model.entries.items() if model.spec.is_vision(name))
        limit = LIMITS[bits].block_error
        if not measured.image_error <= limit:
            problems.append(
                f"The vision encoder's output has an error of {measured.image_error:.2f}; the limit is {limit}."
            )
    return problems


def judge_distance(model: MetaModel, measured: Measurements, advice: str, findings: Findings) -> None:
    """This comes after the other checks: only a checkpoint that has passed them is merely too lossy."""
    if not findings.problems and measured.kl > KL_CEILING:
        findings.problems.append(too_lossy(measured.kl, advice))
        return
    bits = model_precision(model, measured.pruned)
    limits = LIMITS[bits]
    where = f"The error grows most in {_where_error_grows(model, measured)}."
    block_error = max(measured.block_errors)
    # On a short text, one token that a router sends elsewhere moves the mean. Damage is in all tokens.
    if not measured.kl - measured.kl_error <= limits.kl:
        findings.problems.append(
            f"KL to the source is {measured.kl:.3g}; the limit at {bits} bits is {limits.kl}. {where}"
        )
    elif block_error > limits.block_error:
        findings.problems.append(
            f"A block's output has an error of {block_error:.2f}; the limit at {bits} bits is {limits.block_error}. "
            f"{where}"
        )


def too_lossy(kl: float, advice: str) -> str:
    return f"The model is too lossy: KL to the source is {kl:.3g}, and the ceiling is {KL_CEILING}. {advice}"


def worse_answers(worse: list[GreedyAnswer], asked: int, advice: str) -> str:
    loops = sum(answer.loops for answer in worse)
    return (
        f"The model is too lossy: of {asked} greedy answers, {loops} loop and {len(worse) - loops} more reach no end "
        f"token, where the source's do not. One is to {worse[0].question!r}. {advice}"
    )


def _where_error_grows(model: MetaModel, measured: Measurements) -> str:
    errors = [0.0, *(error if math.isfinite(error) else 1e30 for error in measured.block_errors)]
    if max(errors) < 0.01:
        return f"the final norm or {model.head_name}"
    growth = [after - before for before, after in pairwise(errors)]
    return model.block_names[growth.index(max(growth))]


def _exp(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
