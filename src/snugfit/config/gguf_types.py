"""The GGUF types whose weights stay packed. Each scheme describes the Weight that `decode_blocks` gives."""

from snugfit.config.scheme import Scheme

_SCHEMES = (
    Scheme(4, 32, gguf_type="Q4_0"),
    Scheme(5, 32, gguf_type="Q5_0"),
    Scheme(8, 32, gguf_type="Q8_0"),
    Scheme(4, 32, kind="iq4", gguf_type="IQ4_NL"),
    Scheme(4, 32, kind="mxfp4", scale_dtype="U8", gguf_type="MXFP4"),
    Scheme(4, 32, scale_dtype="I8", symmetric=False, superblock_size=32, gguf_type="Q4_1"),
    Scheme(5, 32, scale_dtype="I8", symmetric=False, superblock_size=32, gguf_type="Q5_1"),
    Scheme(2, 16, scale_dtype="I8", symmetric=False, superblock_size=256, gguf_type="Q2_K"),
    Scheme(3, 16, scale_dtype="I8", superblock_size=256, gguf_type="Q3_K"),
    Scheme(4, 32, scale_dtype="I8", symmetric=False, superblock_size=256, gguf_type="Q4_K"),
    Scheme(5, 32, scale_dtype="I8", symmetric=False, superblock_size=256, gguf_type="Q5_K"),
    Scheme(6, 16, scale_dtype="I8", superblock_size=256, gguf_type="Q6_K"),
    Scheme(4, 32, kind="iq4", scale_dtype="I8", superblock_size=256, gguf_type="IQ4_XS"),
)
GGUF_SCHEMES = {str(scheme): scheme for scheme in _SCHEMES}
