"""On a GPU, with random weights: the packed matmul beside torch's, each kind of weight, and a model of 8B's shape."""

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
BEYOND_CACHE = 2**28  # bytes of weights that are read in turn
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


def microseconds(calls: Sequence[Callable[[], object]]) -> float:
    """Of one call: the median over replays of a CUDA graph that has them all, as decoding does."""
    calls[0]()
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for call in calls * -(-16 // len(calls)):
            call()
    for _ in range(7):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(), graph.replay(), end.record(), end.synchronize()
        times.append(start.elapsed_time(end))
    return 1000 * statistics.median(times) / (len(calls) * -(-16 // len(calls)))


def copies(weight: Weight) -> list[Weight]:
    return [arranged(weight).with_tensors(torch.clone) for _ in range(1 + BEYOND_CACHE // weight.nbytes)]


def ours(weights: list[Weight], x: torch.Tensor) -> float:
    return microseconds([partial(multiply, x, operand_of(weight)) for weight in weights])


def inputs(tokens: int, columns: int) -> torch.Tensor:
    return torch.randn(tokens, columns, dtype=torch.bfloat16, device=GPU)


def time_shapes() -> None:
    rows = []
    for name, (outputs, columns) in SHAPES.items():
        with GPU:
            weights = copies(random_weight(4, outputs, columns // 128, 128))
        dense = [weight.dequantize(torch.bfloat16) for weight in weights[: 1 + len(weights) // 3]]
        packed = [torch._convert_weight_to_int4pack(weight.words.view(torch.uint8), 8) for weight in weights]
        numbers = weights[0].scales.T[..., None].repeat(1, 1, 2)
        rows.append([name])
        for x in (inputs(tokens, columns) for tokens in (1, 16, 256)):
            own, bf16 = ours(weights, x), microseconds([partial(torch.mm, x, matrix.T) for matrix in dense])
            int4 = microseconds([partial(torch._weight_int4pack_mm, x, matrix, 128, numbers) for matrix in packed])
            rows[-1] += [f"{own:.1f}", f"{bf16 / own:.2f}", f"{int4 / own:.2f}"]
    print_table(["", *(f"{n}: {what}" for n in (1, 16, 256) for what in ("us", "over bf16", "over int4"))], rows)


def time_kinds() -> None:
    rows, (outputs, columns) = [], SHAPES["8B gate, up"]
    for kind in (kind for kind in KINDS if "cut" not in kind):
        with GPU:
            weights = copies(of_kind(kind, outputs, columns + 16 * (kind == "nvfp4")))
        one, *more = (ours(weights, inputs(tokens, columns)) for tokens in (1, 16, 256))
        rows.append([kind, f"{weights[0].nbytes / one / 1e3:.0f}", *(f"{us:.0f}" for us in (one, *more))])
    print_table(["", "one token, stored GB/s", "1: us", "16: us", "256: us"], rows)


def make_8b(folder: Path) -> Path:
    """One block is compressed, and stands for all 32."""
    with GPU:
        make_model(folder / "source", noise=0.0, **LLAMA_8B, num_hidden_layers=1, vocab_size=128256)
    snugfit.compress(folder / "source", out := folder / "8b", algorithm="rtn", progress=False)
    tensors = tensors_of(out)
    tensors |= {n.replace(".0.", f".{i}."): t.clone() for n, t in tensors.items() if ".0." in n for i in range(1, 32)}
    for path in [*out.glob("model*.safetensors*"), out / "snugfit.json"]:
        path.unlink()
    save_file(tensors, out / "model.safetensors")
    edit_json(out / "config.json", num_hidden_layers=32, max_position_embeddings=131072)
    return out


def time_model() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model, rows = make_8b(Path(folder)), []
        for prompt in (512, 8000):
            speed = snugfit.bench(model, prompt_tokens=prompt, max_model_len=8192)
            speeds = (f"{tokens:.0f}" for tokens in (speed.prompt_tps, speed.decode_tps, speed.batch_tps))
            rows.append([prompt, *speeds, f"{speed.bandwidth_share:.0%}", f"{speed.matmul_share:.0%}"])
    print_table(["prompt", "prompt, tokens/s", "decode", "16 streams", "of bandwidth", "of matmul peak"], rows)


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name(GPU)}, torch {torch.__version__}, triton {triton.__version__}")
    time_shapes(), time_kinds(), time_model()
