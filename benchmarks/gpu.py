"""On a GPU, with random weights: the packed matmul beside torch's, each kind of weight, and a model of 8B's shape."""

import math
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
import triton
from safetensors.torch import save_file

import snugfit
from common import print_table
from snugfit.kernels.triton.matmul import multiply
from snugfit.kernels.triton.operands import arranged, operand_of
from snugfit.weights import Weight

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.helpers.gpu_cases import LLAMA_8B
from tests.helpers.matrices import KINDS, of_kind, random_weight
from tests.helpers.tiny import edit_json, make_model, tensors_of

GPU = torch.device("cuda:0")
BEYOND_CACHE_BYTES = 2**28  # this many bytes of weights are read in turn, so that the L2 cache does not hold them
MIN_CALLS_PER_GRAPH = 16
REPLAYS = 7
BATCH_TOKENS = (1, 16, 256)
GROUP_SIZE = 128
BLOCKS_OF_8B = 32
SHAPES = {
    "8B q, k, v": (6144, 4096),
    "8B o": (4096, 4096),
    "8B gate, up": (28672, 4096),
    "8B down": (4096, 14336),
    "70B q, k, v": (10240, 8192),
    "70B o": (8192, 8192),
    "70B gate, up": (57344, 8192),
    "70B down": (8192, 28672),
}


def microseconds_per_call(calls: Sequence[Callable[[], object]]) -> float:
    """The median over replays of a CUDA graph that holds all the calls, which is how decoding runs them."""
    calls[0]()  # a kernel has to be compiled before it is captured
    captured_calls = list(calls) * math.ceil(MIN_CALLS_PER_GRAPH / len(calls))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in captured_calls:
            call()

    milliseconds = []
    for _ in range(REPLAYS):
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        milliseconds.append(start.elapsed_time(end))
    return 1000 * statistics.median(milliseconds) / len(captured_calls)


def copies_beyond_cache(weight: Weight) -> list[Weight]:
    count = 1 + BEYOND_CACHE_BYTES // weight.nbytes
    return [arranged(weight).with_tensors(torch.clone) for _ in range(count)]


def time_packed_matmul(weights: list[Weight], x: torch.Tensor) -> float:
    return microseconds_per_call([partial(multiply, x, operand_of(weight)) for weight in weights])


def random_input(tokens: int, columns: int) -> torch.Tensor:
    return torch.randn(tokens, columns, dtype=torch.bfloat16, device=GPU)


def shape_cells(outputs: int, columns: int) -> list[str]:
    """For each batch: the microseconds of snugfit's int4, and its speedup over torch's bfloat16 and torch's int4."""
    with GPU:
        weights = copies_beyond_cache(random_weight(4, outputs, columns // GROUP_SIZE, GROUP_SIZE))
    bf16_matrices = [weight.dequantize(torch.bfloat16) for weight in weights[: 1 + len(weights) // 3]]
    int4_matrices = [torch._convert_weight_to_int4pack(weight.words.view(torch.uint8), 8) for weight in weights]
    scales_and_zeros = weights[0].scales.T[..., None].repeat(1, 1, 2)

    cells = []
    for tokens in BATCH_TOKENS:
        x = random_input(tokens, columns)
        bf16_calls = [partial(torch.mm, x, matrix.T) for matrix in bf16_matrices]
        int4_calls = [
            partial(torch._weight_int4pack_mm, x, matrix, GROUP_SIZE, scales_and_zeros) for matrix in int4_matrices
        ]
        snugfit_us = time_packed_matmul(weights, x)
        bf16_us = microseconds_per_call(bf16_calls)
        int4_us = microseconds_per_call(int4_calls)
        cells += [f"{snugfit_us:.1f}", f"{bf16_us / snugfit_us:.2f}", f"{int4_us / snugfit_us:.2f}"]
    return cells


def time_shapes() -> None:
    header = [""]
    for tokens in BATCH_TOKENS:
        header += [f"{tokens}: us", f"{tokens}: over bf16", f"{tokens}: over int4"]
    rows = [[name, *shape_cells(outputs, columns)] for name, (outputs, columns) in SHAPES.items()]
    print_table(header, rows)


def kind_cells(kind: str) -> list[str]:
    outputs, columns = SHAPES["8B gate, up"]
    asked_columns = columns + 16 if kind == "nvfp4" else columns  # of_kind drops NVFP4's last 16
    with GPU:
        weights = copies_beyond_cache(of_kind(kind, outputs, asked_columns))
    microseconds = [time_packed_matmul(weights, random_input(tokens, columns)) for tokens in BATCH_TOKENS]
    gb_per_second = weights[0].nbytes / microseconds[0] / 1e3
    return [f"{figure:.0f}" for figure in (gb_per_second, *microseconds)]


def time_kinds() -> None:
    time_header = [f"{tokens}: us" for tokens in BATCH_TOKENS]
    rows = [[kind, *kind_cells(kind)] for kind in KINDS if "sharded" not in kind]
    print_table(["", "one token, stored GB/s", *time_header], rows)


def make_8b(folder: Path) -> Path:
    """Compresses one block, and writes a model of Llama 8B's shape whose blocks are all copies of it."""
    source = folder / "source"
    out = folder / "8b"
    with GPU:
        make_model(source, noise=0.0, **LLAMA_8B, num_hidden_layers=1, vocab_size=128256)
    snugfit.compress(source, out, algorithm="rtn", progress=False)

    tensors = tensors_of(out)
    first_block = {name: tensor for name, tensor in tensors.items() if ".0." in name}
    for name, tensor in first_block.items():
        for index in range(1, BLOCKS_OF_8B):
            tensors[name.replace(".0.", f".{index}.")] = tensor.clone()
    for path in [*out.glob("model*.safetensors*"), out / "snugfit.json"]:
        path.unlink()
    save_file(tensors, out / "model.safetensors")
    edit_json(out / "config.json", num_hidden_layers=BLOCKS_OF_8B, max_position_embeddings=131072)
    return out


def time_model() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        model = make_8b(Path(folder))
        for prompt_tokens in (512, 8000):
            speed = snugfit.bench(model, prompt_tokens=prompt_tokens, max_model_len=8192)
            speeds = [f"{tps:.0f}" for tps in (speed.prompt_tps, speed.decode_tps, speed.batch_tps)]
            rows.append([prompt_tokens, *speeds, f"{speed.bandwidth_share:.0%}", f"{speed.matmul_share:.0%}"])
    print_table(["prompt", "prefill, tokens/s", "decode", "16 streams", "of bandwidth", "of matmul peak"], rows)


def main() -> None:
    print(f"{torch.cuda.get_device_name(GPU)}, torch {torch.__version__}, triton {triton.__version__}")
    time_shapes()
    time_kinds()
    time_model()


if __name__ == "__main__":
    main()
