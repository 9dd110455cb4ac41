"""MXFP8: FP8 weights, with a power of two for each 32 of them. One byte stores its exponent."""

from dataclasses import dataclass

from snugfit.config.scheme import Scheme

METHOD = "mxfp8"  # the format `fp8`, under another name
GROUP_SIZE = 32
EXPONENT_DTYPES = ("U8", "F8_E8M0")


@dataclass(frozen=True)
class Mxfp8Scheme(Scheme):
    """Once it is read it is FP8 in groups, and bfloat16 holds each of its scales exactly."""

    bits: int = 8
    group_size: int | None = GROUP_SIZE
    kind: str = "fp8"
    scale_dtype: str = "BF16"

    def __str__(self) -> str:
        return "mx" + super().__str__()
