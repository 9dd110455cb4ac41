"""What `compress` returns."""

from dataclasses import asdict, dataclass
from typing import Any

from snugfit.evaluation.verification.verdict import Verdict


@dataclass(frozen=True)
class Report(Verdict):
    """The verdict of verification, with what was written and what that took."""

    scheme: str
    schemes: dict[str, int]  # each scheme, with its number of layers
    sparsity: str | None
    format: str
    group_size: int  # -1 for one scale a row
    bits_per_weight: float  # of the quantized layers, scales included
    bytes: int  # of all tensors
    source_bytes: int
    seconds: float
    peak_memory_bytes: int  # of the whole process
    calibration_tokens: int
    resumed_layers: int
    fallbacks: dict[str, str]  # layers that the solver treated specially, and how
    expert_tokens: dict[str, dict[str, int]]  # for each expert: those routed to it, and those it borrowed


@dataclass(frozen=True)
class Estimate:
    """What a run would take. Memory is an upper bound for one process, and time is rough."""

    fits: bool
    problem: str | None  # why it does not fit
    peak_memory_bytes: int
    gpu_memory_bytes: int
    disk_bytes: int  # the output, and the activations that wait beside it
    seconds: float
    bytes: int  # of all tensors
    bits_per_weight: float
    calibration_tokens: int

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
