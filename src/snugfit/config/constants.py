"""The sizes that the engine uses, and that the planner must therefore count with."""

import math

from snugfit.config.gguf_types import GgufScheme
from snugfit.config.scheme import Scheme
from snugfit.utils.units import ceil_div

MIB = 2**20
FLOAT32_BYTES = 4
PAGE_SIZE = 32  # tokens in a page of the KV cache
MAX_BATCHED_TOKENS = 512  # the token budget of a step
SNAPSHOTS_PER_CHAT = 2  # one near the end of its prompt, and one near that of its answer
MTP_BITS = 4  # that a float multi-token prediction layer is rounded to, beside a quantized model
MAX_CAPTURED_BATCH = 256  # the tokens of a CUDA graph
SAMPLER_CHUNK_ELEMENTS = 2**23  # logits that a GPU samples from at a time
ACTIVATION_GROUP_SIZE = 32  # activations that share a scale in the native kernels
PANEL_ROWS = 64  # weight rows that the native kernels interleave
FP8_GROUP_SIZE = ACTIVATION_GROUP_SIZE  # of the int8 weights that the native kernels convert FP8 to
CUDA_CONTEXT = 640 * MIB
CUBLAS_WORKSPACES = 2 * 32 * MIB  # on an H100, one for the default stream and one for that of CUDA graphs
GPU_SLACK = 1.15  # torch's allocator rounds blocks up and keeps them
HEAD_CHUNK_ELEMENTS = 2**22  # weights of the output layer that a CPU reads, rounds and packs at a time
GENERAL_SCORES = 2**24  # the attention scores of one pass on the general path
REQUEST_BYTES = 160 * MIB  # that all a server's open requests may hold

DEFAULT_IMAGE_PIXELS = 4096**2
MAX_IMAGE_SIDE = 2048  # larger images are shrunk before they reach the model's image processor
MAX_IMAGE_ASPECT = 50
# The images of one prompt, for a model that encodes them together. With cross-attention each has thousands of keys.
MAX_JOINT_IMAGES = 16
MAX_CROSS_ATTENTION_IMAGES = 4


def pages_for(tokens: int) -> int:
    return ceil_div(tokens, PAGE_SIZE)


def chunk_elements(on_gpu: bool) -> int:
    """How many weights are dequantized at a time. It also bounds a chunk of attention scores or of logits."""
    return 2**24 if on_gpu else 2**21


def logits_chunk_size(vocabulary: int, on_gpu: bool) -> int:
    """How many tokens of a prompt have their logits computed at a time."""
    rows = chunk_elements(on_gpu) // vocabulary
    return max(1, min(MAX_BATCHED_TOKENS, rows))


def sampler_chunk_size(vocabulary: int, on_gpu: bool) -> int:
    """How many rows of logits are sampled from at a time. A CPU takes one row of a real vocabulary, for its cache."""
    elements = SAMPLER_CHUNK_ELEMENTS if on_gpu else 2**15
    return max(1, elements // vocabulary)


def captured_sizes(max_rows: int) -> list[int]:
    """The batch sizes that get a CUDA graph. A decode step is padded to the next."""
    largest = min(max_rows, MAX_CAPTURED_BATCH)
    smaller = [size for size in (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192) if size < largest]
    return [*smaller, largest]


def general_chunk_size(num_heads: int, seq_len: int) -> int:
    """How many tokens the general path takes at a time. transformers' attention makes all their scores at once."""
    return max(1, GENERAL_SCORES // max(1, num_heads * seq_len))


def has_native_kernel(scheme: Scheme, shard: range = range(0)) -> bool:
    """`shard` is a rank's columns, if it has only some. Groups are made small enough to end where those do."""
    if scheme.kind == "float":
        return False
    if scheme.kind == "fp8" or scheme.shuffled or not scheme.group_size:
        return True
    group_size = _size_within(shard, scheme.group_size)
    if isinstance(scheme, GgufScheme) and scheme.superblock_size:
        has_whole_runs = _size_within(shard, scheme.superblock_size) % ACTIVATION_GROUP_SIZE == 0
        return has_whole_runs and group_size == scheme.group_size
    if scheme.kind == "int" and group_size == len(shard):  # one scale a row
        return True
    if scheme.bits == 4 and scheme.symmetric:
        return group_size % (ACTIVATION_GROUP_SIZE // 2) == 0
    return group_size % ACTIVATION_GROUP_SIZE == 0


def _size_within(shard: range, group_size: int) -> int:
    if shard and shard.start // group_size == shard[-1] // group_size:
        return len(shard)
    return math.gcd(group_size, shard.start, shard.stop)


def scheme_on_loading(bits: int, columns: int) -> Scheme:
    """The scheme that --load-in-4bit or --load-in-8bit rounds a weight to."""
    max_group_size = 128 if bits == 8 else ACTIVATION_GROUP_SIZE
    group_size = math.gcd(columns, max_group_size)
    if group_size % ACTIVATION_GROUP_SIZE:  # the native kernels would not take these groups
        return Scheme(bits, group_size=None, scale_dtype="BF16")
    return Scheme(bits, group_size, scale_dtype="BF16")
