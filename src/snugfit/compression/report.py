"""What `compress` returns."""

from dataclasses import dataclass

from snugfit.evaluate.verdict import Verdict


@dataclass(frozen=True)
class Report(Verdict):
    """The proof's verdict, with what was written and what that took."""

    scheme: str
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
