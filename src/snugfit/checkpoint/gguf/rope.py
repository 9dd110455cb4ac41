"""transformers' rope_parameters, from a GGUF's keys and its tables of factors."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.checkpoint.gguf.header import shortest_float
from snugfit.checkpoint.gguf.metadata import Metadata
from snugfit.utils.errors import InputError

TABLES = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
DEFAULT_THETA = 10000.0
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_YARN_KEYS = {
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
    "yarn_truncate": "truncate",
}
_UNROTATED = 1e20  # a factor above this stops a frequency


def rope_parameters(metadata: Metadata, head_dim: int) -> dict[str, Any]:
    theta = metadata.get("rope.freq_base", DEFAULT_THETA)
    parameters = {"rope_type": "default", "rope_theta": theta} | _scaling(metadata, theta)
    rotated_dim = metadata.get("rope.dimension_count", head_dim)
    if rotated_dim != head_dim:
        parameters["partial_rotary_factor"] = rotated_dim / head_dim
    return parameters


def _scaling(metadata: Metadata, theta: float) -> dict[str, Any]:
    if "rope_factors_long.weight" in metadata.tensors:
        return _long_rope(metadata)
    if "rope_freqs.weight" in metadata.tensors:
        return _from_factors(metadata, metadata.table("rope_freqs.weight"), theta)
    kind = metadata.get("rope.scaling.type", "linear")
    factor = metadata.get("rope.scaling.factor") or metadata.get("rope.scale_linear") or 1.0
    if kind == "yarn":
        return _yarn(metadata, factor)
    if kind not in ("none", "linear"):
        raise InputError(f"{metadata.path} has RoPE scaling of type {kind!r}, and not the tables for it.")
    if kind == "none" or factor == 1.0:
        return {}
    return {"rope_type": "linear", "factor": factor}


def _yarn(metadata: Metadata, factor: float) -> dict[str, Any]:
    parameters = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": _original_context(metadata),
    }
    for key, name in _YARN_KEYS.items():
        value = metadata.get(f"rope.scaling.{key}")
        if value is not None:
            parameters[name] = value
    return parameters


def _long_rope(metadata: Metadata) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "long_factor": _listed(metadata.table("rope_factors_long.weight")),
        "short_factor": _listed(metadata.table("rope_factors_short.weight")),
        "original_max_position_embeddings": _original_context(metadata),
        "factor": metadata["context_length"] / _original_context(metadata),
        "attention_factor": metadata.get("rope.scaling.attn_factor", 1.0),
    }


def _from_factors(metadata: Metadata, factors: NDArray[np.float32], theta: float) -> dict[str, Any]:
    """The file has only what each frequency is divided by. Known rules are tried, and long RoPE holds any other."""
    is_rotated = factors < _UNROTATED
    if np.allclose(factors[is_rotated], 1, rtol=1e-5):
        return {"rope_type": "proportional", "partial_rotary_factor": float(is_rotated.mean())}
    largest = shortest_float(factors.max())
    if np.allclose(factors, _llama3_factors(theta, len(factors), largest), rtol=1e-4):
        return {"rope_type": "llama3", "factor": largest, **_LLAMA3}
    return {
        "rope_type": "longrope",
        "long_factor": _listed(factors),
        "short_factor": _listed(factors),
        "original_max_position_embeddings": metadata["context_length"],
        "factor": 1.0,
        "attention_factor": 1.0,
    }


def _llama3_factors(theta: float, count: int, factor: float) -> NDArray[np.float64]:
    wavelengths = 2 * math.pi * theta ** (np.arange(count) / count)
    turns = _LLAMA3["original_max_position_embeddings"] / wavelengths
    unscaled_share = np.interp(turns, [_LLAMA3["low_freq_factor"], _LLAMA3["high_freq_factor"]], [0, 1])
    return 1 / (unscaled_share + (1 - unscaled_share) / factor)


def _original_context(metadata: Metadata) -> int:
    return metadata.get("rope.scaling.original_context_length") or metadata["context_length"]


def _listed(factors: NDArray[np.float32]) -> list[float]:
    return [shortest_float(factor) for factor in factors]
