"""The names that GGUF files go by, such as Q4_K_M. Each is a main type, with finer ones for some tensors."""

from dataclasses import dataclass

from snugfit.config.gguf_types import GGUF_SCHEMES, GgufScheme
from snugfit.config.scheme import Scheme

DEFAULT_MIX = "Q4_K_M"
# Each mix's main type, from the smallest mix to the largest.
MIXES = {
    "Q2_K": "Q2_K",
    "Q3_K_S": "Q3_K",
    "Q3_K_M": "Q3_K",
    "Q3_K_L": "Q3_K",
    "IQ4_XS": "IQ4_XS",
    "IQ4_NL": "IQ4_NL",
    "Q4_0": "Q4_0",
    "Q4_K_S": "Q4_K",
    "Q4_K_M": "Q4_K",
    "Q5_0": "Q5_0",
    "Q5_K_S": "Q5_K",
    "Q5_K_M": "Q5_K",
    "Q6_K": "Q6_K",
    "Q8_0": "Q8_0",
}
# The type in blocks of 32 that llama.cpp takes where rows are not whole superblocks.
FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "IQ4_XS": "IQ4_NL", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


@dataclass(frozen=True)
class TensorRole:
    """What a tensor's type in a mix depends on."""

    kind: str  # embedding, output, attn_k, attn_v, attn_output, ffn_down or other
    position: int = 0  # among the blocks that have such a tensor
    count: int = 1  # of those blocks
    queries_per_key: int = 1
    num_experts: int = 0


def gguf_scheme(scheme: Scheme) -> GgufScheme:
    """The type that holds MXFP4, or symmetric integers in groups of 32."""
    if isinstance(scheme, GgufScheme):
        return scheme
    return GGUF_SCHEMES["MXFP4" if scheme.kind == "mxfp4" else f"Q{scheme.bits}_0"]


def mix_for_bits(bits: float) -> str:
    """The mix whose embedding and output layer go with this mean number of bits a weight."""
    thresholds = {"Q8_0": 8.0, "Q6_K": 6.5, "Q5_K_S": 5.5, "Q4_K_S": 4.25, "Q3_K_S": 3.4}
    return next((mix for mix, threshold in thresholds.items() if bits >= threshold), "Q2_K")


def type_in_mix(mix: str, role: TensorRole) -> str:
    """The type that llama.cpp's quantizer gives such a tensor, so that a name means the same size in both."""
    if role.kind == "output":
        return "Q8_0" if mix == "Q8_0" else "Q6_K"
    if role.num_experts == 8 and role.kind in ("attn_k", "attn_v"):
        return "Q8_0"
    if role.num_experts == 8 and role.kind == "attn_output":
        is_raised = mix in ("Q2_K", "Q3_K_S", "Q3_K_M", "IQ4_XS", "IQ4_NL", "Q4_K_S", "Q4_K_M")
        return "Q5_K" if is_raised else MIXES[mix]
    return _finer_types(role).get(mix) or MIXES[mix]


def _finer_types(role: TensorRole) -> dict[str, str]:
    """The mixes in which the tensor does not have the main type."""
    if role.kind not in ("attn_v", "attn_output", "ffn_down"):
        return {}
    types = {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}
    if role.kind == "attn_output":
        return types

    first_eighth = role.count // 8
    is_at_an_end = not first_eighth <= role.position < 7 * role.count // 8
    if is_at_an_end or (role.position - first_eighth) % 3 == 2:
        types |= {"Q4_K_M": "Q6_K", "Q5_K_M": "Q6_K"}
    leading_blocks = {"Q3_K_M": 2, "Q4_K_S": 4}
    if role.kind == "ffn_down":
        leading_blocks = {"Q3_K_M": role.count // 16, "Q4_K_S": first_eighth}
    types |= {mix: "Q5_K" for mix, num_blocks in leading_blocks.items() if role.position < num_blocks}
    if role.kind == "attn_v" and role.queries_per_key >= 4:
        types |= {"Q2_K": "Q4_K", "IQ4_XS": "Q5_K", "IQ4_NL": "Q5_K"}
    return types
