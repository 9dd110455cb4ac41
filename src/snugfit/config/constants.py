"""The sizes that the engine works in, and that a plan therefore counts."""

import math

from snugfit.config.scheme import Scheme
from snugfit.utils.units import ceil_div

MIB = 2**20
FLOAT32_BYTES = 4  # bytes
PAGE_SIZE = 32  # tokens of the cache
MAX_BATCHED_TOKENS = 512
MAX_CAPTURED_BATCH = 32  # of CUDA graphs. Larger steps hide the launches themselves.
ACTIVATION_GROUP_SIZE = 32  # activations that share a scale in the native kernels
PANEL_ROWS = 64  # weight rows that they interleave
FP8_GROUP_SIZE = ACTIVATION_GROUP_SIZE  # of the int8 that they run FP8 as
CUDA_CONTEXT = 640 * MIB
CUBLAS_WORKSPACES = 2 * 32 * MIB  # on an H100, for the usual stream and for that of CUDA graphs
GPU_SLACK = 1.15  # torch's allocator rounds blocks up and keeps them
HEAD_CHUNK_ELEMENTS = 2**22  # weights of the output layer that a CPU reads, rounds and packs at a time
REQUEST_BYTES = 160 * MIB  # that all a server's open requests may hold

DEFAULT_IMAGE_PIXELS = 4096**2
MAX_IMAGE_SIDE = 2048  # larger pictures are shrunk before the model's own processor sees them
MAX_IMAGE_ASPECT = 50


def pages_for(tokens: int) -> int:
    return ceil_div(tokens, PAGE_SIZE)


def chunk_elements(on_gpu: bool) -> int:
    """Of weights dequantized, or attention scores or logits made, at a time."""
    return 2**24 if on_gpu else 2**21


def logit_rows(vocabulary: int, on_gpu: bool) -> int:
    return max(1, min(MAX_BATCHED_TOKENS, chunk_elements(on_gpu) // vocabulary))


def has_native_kernel(scheme: Scheme) -> bool:
    if scheme.kind in ("fp8", "float") or scheme.shuffled:
        return scheme.kind != "float"
    return (scheme.group_size or ACTIVATION_GROUP_SIZE) % (
        ACTIVATION_GROUP_SIZE // 2 if scheme.bits == 4 and scheme.symmetric else ACTIVATION_GROUP_SIZE
    ) == 0


def scheme_on_loading(bits: int, columns: int) -> Scheme:
    group = math.gcd(columns, 128 if bits == 8 else ACTIVATION_GROUP_SIZE)
    return Scheme(bits, None if group % ACTIVATION_GROUP_SIZE else group, scale_dtype="BF16")
