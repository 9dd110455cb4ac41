"""The GGUF types whose weights stay packed. Each scheme describes the Weight that `decode_blocks` gives."""

from dataclasses import dataclass

from snugfit.config.scheme import Scheme


@dataclass(frozen=True, kw_only=True)
class GgufScheme(Scheme):
    type_name: str  # such as Q4_K
    # Columns that share a float16 scale, where the groups' scales are int8. If it is not symmetric, mins are as scales.
    superblock_size: int | None = None

    def __str__(self) -> str:
        return self.type_name


_SCHEMES = (
    GgufScheme(4, 32, type_name="Q4_0"),
    GgufScheme(5, 32, type_name="Q5_0"),
    GgufScheme(8, 32, type_name="Q8_0"),
    GgufScheme(4, 32, kind="iq4", type_name="IQ4_NL"),
    GgufScheme(4, 32, kind="mxfp4", scale_dtype="U8", type_name="MXFP4"),
    GgufScheme(4, 32, scale_dtype="I8", symmetric=False, superblock_size=32, type_name="Q4_1"),
    GgufScheme(5, 32, scale_dtype="I8", symmetric=False, superblock_size=32, type_name="Q5_1"),
    GgufScheme(2, 16, scale_dtype="I8", symmetric=False, superblock_size=256, type_name="Q2_K"),
    GgufScheme(3, 16, scale_dtype="I8", superblock_size=256, type_name="Q3_K"),
    GgufScheme(4, 32, scale_dtype="I8", symmetric=False, superblock_size=256, type_name="Q4_K"),
    GgufScheme(5, 32, scale_dtype="I8", symmetric=False, superblock_size=256, type_name="Q5_K"),
    GgufScheme(6, 16, scale_dtype="I8", superblock_size=256, type_name="Q6_K"),
    GgufScheme(4, 32, kind="iq4", scale_dtype="I8", superblock_size=256, type_name="IQ4_XS"),
)
GGUF_SCHEMES = {scheme.type_name: scheme for scheme in _SCHEMES}
