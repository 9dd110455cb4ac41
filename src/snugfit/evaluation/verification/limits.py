"""How far a model may be from its source, and what to try when it is further.

docs/proof.md derives the limits.
"""

import math
from collections import Counter
from dataclasses import dataclass

from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.record import KL_CEILING
from snugfit.config.gguf_types import GgufScheme
from snugfit.config.scheme import Scheme
from snugfit.evaluation.verification.gguf_source import stored_scheme

FLOAT_LIMIT = 0.05  # of a tensor that was copied, and at most changed its dtype
LAYERWISE_LIMIT = 0.01  # of the layerwise pass's logits, against those of the model's own forward
# With no source to compare with: the fraction of a uniform distribution's loss, ln(vocabulary), that a model may reach.
RANDOM_LOSS_LIMIT = 0.6
_NEXT_GGUF_MIX = {2: "Q3_K_M", 3: "Q4_K_M", 4: "Q5_K_M", 5: "Q6_K"}  # by the bits of the main type


@dataclass(frozen=True)
class Limits:
    """What a sound checkpoint stays within. Past them it is damaged, even if it is below the ceiling."""

    kl: float
    block_error: float
    layer_error: float


LIMITS = {  # by the precision that a scheme has, in bits
    2: Limits(kl=KL_CEILING, block_error=1.0, layer_error=0.95),
    3: Limits(kl=KL_CEILING, block_error=0.85, layer_error=0.8),
    4: Limits(kl=KL_CEILING, block_error=0.7, layer_error=0.7),
    6: Limits(kl=0.2, block_error=0.35, layer_error=0.4),
    8: Limits(kl=0.03, block_error=0.15, layer_error=0.3),
}


def precision(scheme: Scheme | None, pruned: bool = False) -> int:
    """The key of LIMITS that a scheme is judged by.

    FP8 errs like 6-bit integers, and pruning half the weights like 2-bit ones. Quantized activations cost a step.
    """
    if scheme is None:
        return 2 if pruned else 8
    bits = 6 if scheme.kind == "fp8" else scheme.bits
    if pruned:
        bits = 2
    if scheme.activations and scheme.kind.endswith("fp4"):
        bits = min(bits, 3)
    elif scheme.activations == "static":
        bits = min(bits, 4)
    elif scheme.activations:
        bits = min(bits, 6)
    return max(known for known in LIMITS if known <= bits)


def model_precision(model: MetaModel, pruned: set[str]) -> int:
    """The precision that has the mean squared error of the changed layers, weighted by their sizes.

    So one coarse layer does not loosen the limits for the whole model.
    """
    sizes: Counter[int] = Counter()
    for name, entry in model.entries.items():
        is_pruned = name.removesuffix(".weight") in pruned
        scheme = stored_scheme(model, entry)
        if is_pruned or scheme:
            sizes[precision(scheme, is_pruned)] += math.prod(entry.shape)
    error = sum(size * 4 ** (8 - bits) for bits, size in sizes.items())
    return max(bits for bits in LIMITS if sizes.total() * 4 ** (8 - bits) >= error)


def next_scheme(model: MetaModel, is_pruned: bool, is_calibrated: bool) -> str:
    """A sentence of advice that names the next finer scheme."""
    sizes: Counter[Scheme] = Counter()
    for entry in model.entries.values():
        if entry.scheme and entry.scheme.kind != "float":
            sizes[entry.scheme] += math.prod(entry.shape)
    scheme = max(sizes, key=sizes.__getitem__, default=None)
    bits = scheme.bits if scheme else 4
    if is_pruned:
        return f"Try --scheme W{max(bits, 4)}A16 without --sparsity."
    if scheme is None or (bits == 8 and scheme.kind == "int" and not scheme.activations):
        return "No scheme is finer: use the source."
    name = f"W{min(bits + 1, 8)}A16"
    if isinstance(scheme, GgufScheme):
        name = _NEXT_GGUF_MIX.get(bits, "Q8_0")
    elif scheme.kind in ("nvfp4", "mxfp4") and scheme.activations:
        name = f"{scheme.kind.upper()}A16"
    elif scheme.activations and bits < 8:
        name = "W8A8"
    return f"Try --scheme {name}." if is_calibrated else f"Try --scheme {name}, and without --algorithm rtn."
