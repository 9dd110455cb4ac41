"""All that needs a real GPU, on random weights: the kernels, every family and scheme, compress, offload and the plan.

Words on the command line choose checks by name. Compiling takes most of the time, so they run side by side.
"""

import logging
import os
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
import triton

import snugfit
from snugfit.config.constants import CUDA_CONTEXT
from snugfit.model.fused import FusedBlock
from tests.helpers.gpu_cases import ATTENTIONS, LLAMA_8B, attention_error, experts_error, linear_error
from tests.helpers.matrices import KINDS
from tests.helpers.tiny import (
    FAMILIES,
    MOE_FAMILIES,
    QUICK,
    make_model,
    random_ids,
    relative_error,
    stock_logits,
    write_jsonl,
)

GPU = torch.device("cuda:0")
SCHEMES = {name: {"scheme": name} for name in ["W4A16_ASYM", "W3A16", "W8A8", "FP8_BLOCK", "FP8", "NVFP4", "MXFP4A16"]}
SCHEMES |= {"2:4 with an FP8 cache": {"sparsity": "2:4", "kv_cache_dtype": "fp8"}, "mixed widths": {"bits": 4.5}}


def below(limit, value):
    assert value < limit, f"{value:.3g} is not below {limit:.3g}"


def multiplies(kind, folder):
    for tokens, dtype in [(1, torch.bfloat16), (9, torch.bfloat16), (300, torch.bfloat16), (9, torch.float16)]:
        below(0.01, linear_error(kind, 1000, 4096, tokens, dtype, GPU))


def attends(case, folder):
    below(0.02, attention_error(case, torch.bfloat16, GPU))


def routes(kind, folder):
    below(0.01, experts_error(kind, 1024, torch.bfloat16, GPU))


def runs(model, gpu_memory=8, **options):
    """A prompt, and then one token a step, which is what CUDA graphs replay. The judge is float32 on the CPU."""
    ids, rounding = random_ids(200), {"load_in_4bit": options.get("load_in_4bit", False)}
    with snugfit.load(model, dtype="float32", device="cpu", max_model_len=256, **rounding) as judge:
        expected = judge.logits(ids)[0]
    torch.cuda.reset_peak_memory_stats(GPU)
    before = torch.cuda.memory_allocated(GPU)
    with snugfit.load(model, gpu_memory=gpu_memory, **options) as fast:
        for step_tokens, length in (512, 200), (1, 70):
            fast._engine.scheduler.max_batched_tokens = step_tokens
            errors = (fast.logits(ids[:, :length])[0] - expected[:length]).norm(dim=1) / expected[:length].norm(dim=1)
            below(0.1, errors.quantile(0.8))  # a token may sit between two experts
        decoder = fast._engine.runner
        assert fast.kernels == "triton" and fast.plan.offloaded == ("gpu_layers" in options)
        assert fast.plan.offloaded or decoder.graphs.captured
        is_plain = decoder.meta_model.family.plain_block and "kv_cache_dtype" not in options
        assert isinstance(decoder.model.blocks[-1].fast, FusedBlock) == is_plain
        below(fast.plan.devices[0]["total_bytes"] - CUDA_CONTEXT, torch.cuda.max_memory_allocated(GPU) - before)


def family_runs(family, folder):
    make_model(folder, family, **(FAMILIES | MOE_FAMILIES)[family])
    with snugfit.load(folder, dtype="float32", gpu_memory=8) as exact:
        below(1e-4, relative_error(exact.logits(random_ids(40)), stock_logits(folder, random_ids(40))))
    runs(folder, load_in_4bit=True)


def scheme_works(scheme, folder):
    """From the model's own text. The proof, repeated on the CPU, must agree."""
    source, out = make_model(folder / "source"), folder / "out"
    report = snugfit.compress(source, out, device="cuda:0", **SCHEMES[scheme], **QUICK)
    assert report.passed, report.problems
    below(0.1, abs(snugfit.verify(out, against=source, device="cpu", progress=False).kl / report.kl - 1))
    if "kv_cache_dtype" not in SCHEMES[scheme]:
        evaluated = snugfit.eval([source, out], gpu_memory=8, progress=False).models[1].kl
        below(0.2 * report.kl + 1e-4, abs(evaluated - report.kl))  # bfloat16 adds a little
    runs(out)


def real_shape_works(family, folder):
    data = write_jsonl(folder / "data.jsonl", [{"text": f"{n} times {n} is {n * n}. " * 40} for n in range(40)])
    with GPU:
        make_model(folder / "source", family, noise=0.0, **LLAMA_8B if family == "llama" else {"hidden_size": 1024})
    job = partial(snugfit.compress, folder / "source", folder / "out", data=data, samples=24, device="cuda:0")
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(GPU)
    least = job(dry_run=True).gpu_memory_bytes
    capped = job(progress=False, gpu_memory=f"{least}B")  # activations wait on disk
    peak = torch.cuda.max_memory_allocated(GPU)
    for options in {}, {"gpu_layers": 1}, {"kv_cache_dtype": "fp8"}:
        runs(folder / "out", **options)
    below(least - CUDA_CONTEXT, peak)
    assert capped.passed and job(progress=False, overwrite=True).kl == capped.kl


CHECKS = {
    f"{name} {case}": partial(check, case)
    for name, check, cases in [
        ("compress, run and offload", real_shape_works, ["llama", "mixtral"]),
        ("family", family_runs, FAMILIES | MOE_FAMILIES),
        ("scheme", scheme_works, SCHEMES),
        ("matmul", multiplies, KINDS),
        ("experts", routes, ["int4", "int4 shuffled", "nvfp4"]),
        ("attention", attends, ATTENTIONS),
    ]
    for case in cases
}


class Fallbacks(logging.Handler):
    def emit(self, record):
        assert "slow" not in record.getMessage(), record.getMessage()


def passes(name):
    torch.set_num_threads(2)
    logging.getLogger("snugfit").handlers, started, failure = [Fallbacks()], time.perf_counter(), ""
    try:
        with tempfile.TemporaryDirectory() as folder:
            CHECKS[name](Path(folder))
    except Exception:
        failure = "\n" + traceback.format_exc()
    print(f"{'FAILED' if failure else 'passed'} {name}, {time.perf_counter() - started:.0f} s{failure}", flush=True)
    return not failure


def main():
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU here.")
    print(f"{torch.cuda.get_device_name(GPU)}, torch {torch.__version__}, triton {triton.__version__}", flush=True)
    names = [name for name in CHECKS if any(word in name for word in sys.argv[1:] or [""])]
    workers = max(1, min(os.cpu_count() - 2, torch.cuda.mem_get_info(GPU)[0] // (5 * 2**30)))
    with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        failed = [name for name, passed in zip(names, pool.map(passes, names), strict=True) if not passed]
    print(f"{len(names) - len(failed)} of {len(names)} passed.")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
