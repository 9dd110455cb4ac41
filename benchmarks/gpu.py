"""On a GPU, with random weights of an 8B's shape: the matmuls, and a server's speed and memory, beside their goals."""

import math
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx2
import torch
import triton
from safetensors.torch import save_file

import snugfit
from common import print_table, serving
from snugfit.config.constants import MIB, PAGE_SIZE
from snugfit.kernels import varlen
from snugfit.kernels.dispatch import kernels_for
from snugfit.kernels.interface import AttentionParams, BatchMetadata, InputFormat, Kernels, KVCache, Span
from snugfit.kernels.peaks import memory_bandwidth
from snugfit.kernels.triton import attention
from snugfit.utils.slow_path_log import SlowPathLog

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.helpers.gpu_cases import LLAMA_8B
from tests.helpers.matrices import of_kind, random_weight
from tests.helpers.tiny import edit_json, make_model, tensors_of

GPU = torch.device("cuda:0")
BEYOND_CACHE_BYTES = 2**28  # this many bytes of weights are read in turn, so that the L2 cache does not hold them
MIN_CALLS_PER_GRAPH = 16
REPLAYS = 7
BLOCKS_OF_8B = 32
VOCAB_SIZE = 128256
SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]  # of q with k and v, o, gate with up, and down
PREFILL_TOKENS = 2048
DECODE_TOKENS = 512
STREAMS = 64
# A scheme's weights, its inputs, and for each count of rows its goal as a multiple of bfloat16's speed.
SCHEMES = {
    "W4A16": (partial(of_kind, "int4"), None, {1: 3, PREFILL_TOKENS: 0.9}),
    "FP8": (partial(of_kind, "fp8"), InputFormat(True, None), {PREFILL_TOKENS: 1.5}),
    "W8A8": (lambda rows, columns: random_weight(8, rows, 1, columns), InputFormat(False, None), {PREFILL_TOKENS: 1.5}),
}

Row = tuple[str, str, str, bool]  # what is measured, the figure, the goal, and whether it is met


class Reading(NamedTuple):
    time: float
    busy_share: float  # of the driver's last period, in which some kernel ran
    used_bytes: int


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


def copies_beyond_cache(nbytes: int) -> range:
    return range(1 + BEYOND_CACHE_BYTES // nbytes)


def matmul_rows(kernels: Kernels) -> Iterator[Row]:
    """The time of a block's four matmuls, through the layers that the engine would run."""
    for name, (make_weight, input_format, goals) in SCHEMES.items():
        packed_us = dict.fromkeys(goals, 0.0)
        dense_us = dict.fromkeys(goals, 0.0)
        for rows, columns in SHAPES:
            with GPU:
                weight = kernels.pack(make_weight(rows, columns))
            dense = weight.dequantize(kernels.cache_dtype)
            matrices = [dense.clone() for _ in copies_beyond_cache(dense.nbytes)]
            layers = [
                kernels.linear(weight.with_tensors(torch.clone), None) for _ in copies_beyond_cache(weight.nbytes)
            ]
            for layer in layers:
                if input_format:
                    kernels.allow_8bit_inputs(layer, input_format)
                kernels.finish(layer)
            for tokens in goals:
                x = torch.randn(tokens, columns, dtype=dense.dtype, device=GPU)
                packed_us[tokens] += microseconds_per_call([partial(layer, x) for layer in layers])
                dense_us[tokens] += microseconds_per_call([partial(torch.mm, x, matrix.T) for matrix in matrices])
        for tokens, goal in goals.items():
            ratio = dense_us[tokens] / packed_us[tokens]
            yield f"{name} matmul, rows: {tokens:,}", f"{ratio:.2f} times bfloat16", f"{goal} times", ratio >= goal


def attention_rows() -> Iterator[Row]:
    """Whether flash attention repays the gathering of its keys."""
    if not varlen.runs_on(GPU):
        return
    pages = list(range(2 * PREFILL_TOKENS // PAGE_SIZE))
    cache = KVCache.empty(8, len(pages), 128, torch.float16, GPU)
    cache.keys.normal_()
    cache.values.normal_()
    metadata = BatchMetadata([Span(PREFILL_TOKENS, 2 * PREFILL_TOKENS, pages)], GPU)
    query = torch.randn(PREFILL_TOKENS, 32, 128, dtype=torch.float16, device=GPU)
    params = AttentionParams(32, 128**-0.5)
    paged_us = microseconds_per_call([partial(attention.attend, query, 128, params, cache, metadata)])
    ratio = paged_us / microseconds_per_call([partial(varlen.attend, query, params, cache, metadata)])
    yield "Flash attention in prefill", f"{ratio:.2f} times Triton", "1 time", ratio >= 1


def make_8b(folder: Path) -> Path:
    """Compresses one block, and writes a model of Llama 8B's shape whose blocks are all copies of it."""
    source = folder / "source"
    out = folder / "8b"
    with GPU:
        make_model(source, noise=0.0, **LLAMA_8B, num_hidden_layers=1, vocab_size=VOCAB_SIZE)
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


def read_driver() -> Reading:
    uuid = torch.cuda.get_device_properties(GPU).uuid
    query = ["--query-gpu=utilization.gpu,memory.used", "--format=csv,noheader,nounits", f"--id=GPU-{uuid}"]
    percent, mebibytes = subprocess.check_output(["nvidia-smi", *query], text=True).split(",")
    return Reading(time.perf_counter(), int(percent) / 100, int(mebibytes) * MIB)


@contextmanager
def watching_driver() -> Iterator[list[Reading]]:
    """The list grows ten times a second. Its first reading is from before the block."""
    readings = [read_driver()]
    stop = threading.Event()

    def watch() -> None:
        while not stop.wait(0.1):
            readings.append(read_driver())

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            yield readings
        finally:
            stop.set()
        watcher.result()


def complete(client: httpx2.Client, seed: int, prompt_tokens: int, max_tokens: int, **sampling: float) -> float:
    """The seconds of one streamed completion. Each seed has its own prompt, which the prefix cache does not hold."""
    prompt = [10 + seed] * prompt_tokens
    body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "stream": True, "seed": seed, **sampling}
    started = time.perf_counter()
    response = client.post("/v1/completions", json=body).raise_for_status()
    seconds = time.perf_counter() - started
    if '"length"' not in response.text:
        raise SystemExit(f"A completion ended early: {response.text[-500:]}")
    return seconds


def server_rows(model: Path) -> Iterator[Row]:
    bandwidth = memory_bandwidth(GPU)
    bytes_per_token = sum(tensor.nbytes for name, tensor in tensors_of(model).items() if "embed" not in name)
    torch.cuda.empty_cache()
    flags = ["--max-model-len", str(PREFILL_TOKENS + DECODE_TOKENS), "--max-num-seqs", str(STREAMS)]
    with (
        watching_driver() as readings,
        serving(model, *flags) as (url, _),
        httpx2.Client(base_url=url, timeout=120, trust_env=False) as client,
    ):
        plan = client.get("/plan").raise_for_status().json()
        complete(client, STREAMS, PREFILL_TOKENS, 8, temperature=0)
        first_token_seconds = complete(client, STREAMS + 1, 16, 1, temperature=0)
        seconds = complete(client, STREAMS + 2, 16, 1 + DECODE_TOKENS, temperature=0) - first_token_seconds
        share = bytes_per_token * DECODE_TOKENS / seconds / bandwidth
        figure = f"{DECODE_TOKENS / seconds:.0f} tokens/s, {share:.0%} of {bandwidth / 1e9:.0f} GB/s"
        yield "Decode, one stream, through HTTP", figure, "50%", share >= 0.5

        sample = partial(complete, client, prompt_tokens=16, max_tokens=2 * DECODE_TOKENS, temperature=0.8, top_p=0.95)
        started = time.perf_counter()
        with ThreadPoolExecutor(STREAMS) as pool:
            list(pool.map(sample, range(STREAMS)))
        seconds = time.perf_counter() - started
        # The driver averages over as much as a second, so the first readings still count the time before.
        busy = statistics.mean(reading.busy_share for reading in readings if reading.time > started + seconds / 4)
        figure = f"{STREAMS * 2 * DECODE_TOKENS / seconds:.0f} tokens/s, busy {busy:.0%}"
        yield f"{STREAMS} sampled streams", figure, "90%", busy >= 0.9

    peak = max(reading.used_bytes for reading in readings) - readings[0].used_bytes
    excess = plan["devices"][0]["total_bytes"] / peak - 1
    yield "The plan", f"{excess:+.1%} of the driver's peak of {peak / MIB:,.0f} MiB", "0 to +10%", 0 <= excess <= 0.1


def all_rows(kernels: Kernels) -> Iterator[Row]:
    yield from matmul_rows(kernels)
    yield from attention_rows()
    with tempfile.TemporaryDirectory() as folder:
        yield from server_rows(make_8b(Path(folder)))


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU here.")
    kernels = kernels_for(GPU, torch.bfloat16, dtype_is_explicit=False, slow_paths=SlowPathLog())
    print(f"{torch.cuda.get_device_name(GPU)}, torch {torch.__version__}, triton {triton.__version__}, {kernels.name}")
    print_table(["", "Measured", "Goal", "Met"], [])
    for name, figure, goal, is_met in all_rows(kernels):  # each as it comes, in case time runs out
        print(f"| {name} | {figure} | {goal} | {'yes' if is_met else 'no'} |", flush=True)


if __name__ == "__main__":
    main()
