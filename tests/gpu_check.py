"""All that needs a real GPU, on random weights of real shapes: kernels, compress, offload, the plan, and timings."""

import logging
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path

import torch
import triton.testing

import snugfit
from gpu_cases import ATTENTIONS, attention_error, linear_error
from matrices import KINDS, random_weight
from snugfit.kernels.gpu.matmul import multiply
from snugfit.kernels.gpu.tiles import operand_of
from snugfit.placement.limits import CUDA_CONTEXT
from tiny import MIXTURES, make_model, random_ids, relative_error, write_jsonl

GPU = torch.device("cuda:0")
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES = {"8B gate": (14336, 4096), "8B down": (4096, 14336), "70B gate": (28672, 8192), "70B down": (8192, 28672)}


def below(limit, value):
    assert value < limit, f"{value:.3g} is not below {limit:.3g}"


def compresses(folder, family, **shape):
    data = write_jsonl(folder / "data.jsonl", [{"text": f"{n} times {n} is {n * n}. " * 40} for n in range(40)])
    source = make_model(folder / f"{family}-source", family, **shape)
    assert snugfit.compress(source, folder / family, data=data, samples=16, device="cuda:0", progress=False).passed


def runs(model, **options):
    """A prompt, and then one token a step, which is what CUDA graphs replay."""
    ids = random_ids(300)
    with snugfit.load(model, dtype="float32", device="cuda:0") as judge:
        expected = judge.logits(ids)
    torch.cuda.reset_peak_memory_stats(GPU)
    before = torch.cuda.memory_allocated(GPU)
    with snugfit.load(model, device="cuda:0", **options) as fast:
        below(0.1, relative_error(fast.logits(ids), expected))
        fast._engine.scheduler.step_tokens = 1
        below(0.1, relative_error(fast.logits(ids[:, :70]), expected[:, :70]))
        assert fast.kernels == "triton" and fast.plan.offloaded == ("gpu_layers" in options)
        assert fast.plan.offloaded or fast._engine.decoder.graphs.recordings
        below(fast.plan.devices[0]["total_bytes"] - CUDA_CONTEXT, torch.cuda.max_memory_allocated(GPU) - before)


def time_matmuls():
    print("| shape | rows | snugfit, us | bf16, us | torch's int4, us | bf16 over snugfit |\n" + "| --- " * 6 + "|")
    for name, (rows, columns) in SHAPES.items():
        with GPU:
            weight = random_weight(4, rows, columns // 128, 128)
        operand, dense = operand_of(weight), weight.dequantize(torch.bfloat16)
        packed = torch._convert_weight_to_int4pack(weight.words.view(torch.uint8), 8)
        numbers = weight.scales.T[..., None].repeat(1, 1, 2)
        for tokens in (1, 16, 256):
            x = torch.randn(tokens, columns, dtype=torch.bfloat16, device=GPU)
            ways = (
                partial(multiply, x, operand),
                partial(torch.mm, x, dense.T),
                partial(torch._weight_int4pack_mm, x, packed, 128, numbers),
            )
            ours, bf16, int4 = (1000 * triton.testing.do_bench(way, return_mode="median") for way in ways)
            print(f"| {name} | {tokens} | {ours:.0f} | {bf16:.0f} | {int4:.0f} | {bf16 / ours:.2f} |", flush=True)


def checks(folder):
    for kind in KINDS:
        yield (
            kind,
            lambda kind=kind: [
                below(0.01, linear_error(kind, 1024, 4096, n, torch.bfloat16, GPU)) for n in (1, 9, 256)
            ],
        )
    for case in ATTENTIONS:
        yield f"attention, {case}", lambda case=case: below(0.02, attention_error(case, torch.bfloat16, GPU))
    for family, shape in {"llama": LLAMA_8B, "mixtral": MIXTURES["mixtral"] | {"num_experts_per_tok": 4}}.items():
        yield f"compress {family}", partial(compresses, folder, family, **shape)
        yield f"run {family} within its plan", partial(runs, folder / family)
        yield f"offload {family}", partial(runs, folder / family, gpu_layers=1)
    yield "timings", time_matmuls


class Fallbacks(logging.Handler):
    def emit(self, record):
        assert "slow" not in record.getMessage(), record.getMessage()


def main():
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU here.")
    print(f"{torch.cuda.get_device_name(GPU)}, torch {torch.__version__}, triton {triton.__version__}")
    logging.getLogger("snugfit").addHandler(Fallbacks())
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        for name, check in checks(Path(folder)):
            try:
                check()
            except Exception:
                traceback.print_exc()
                failed.append(name)
            print("FAILED" if name in failed else "passed", name, flush=True)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
