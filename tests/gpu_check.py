"""The checks that need a real GPU, on random weights: kernels, families, schemes, compress, offload and the plan.

Words on the command line choose checks by name. Compiling takes most of the time, so the checks run in parallel.
"""

import argparse
import logging
import os
import sys
import tempfile
import time
import traceback
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import torch
import triton

import snugfit
from snugfit.config.constants import CUDA_CONTEXT
from snugfit.kernels.dispatch import NO_HUMMING_VARIABLE, kernels_for
from snugfit.utils.slow_path_log import SlowPathLog
from tests.helpers.gpu_cases import ATTENTIONS, LLAMA_8B, attention_error, experts_error, linear_error
from tests.helpers.matrices import GGUF_TYPES, KINDS, of_kind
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
BYTES_PER_WORKER = 5 * 2**30
FAILURE_PHRASES = ["The GPU kernel for", "gave another result", "does not run here", "GPUs take the reference path"]
HUMMING_KINDS = ["int3 zeros", "int4", "int4 shuffled", "int8", "nvfp4", "mxfp4", "fp8", "Q5_0"]
SCHEMES = {name: {"scheme": name} for name in ["W4A16_ASYM", "W3A16", "W8A8", "FP8_BLOCK", "FP8", "NVFP4", "MXFP4A16"]}
SCHEMES |= {"2:4 with an FP8 cache": {"sparsity": "2:4", "kv_cache_dtype": "fp8"}, "mixed precision": {"bits": 4.5}}


def assert_below(value, limit):
    assert value < limit, f"{value:.3g} is not below {limit:.3g}"


def check_matmul(kind, folder):
    for tokens, dtype in [(1, torch.bfloat16), (9, torch.bfloat16), (300, torch.bfloat16), (9, torch.float16)]:
        assert_below(linear_error(kind, 1000, 4096, tokens, dtype, GPU), 0.01)


def check_humming(kind, folder):
    kernels = kernels_for(GPU, torch.bfloat16, False, SlowPathLog())
    weight = of_kind(kind, 1024, 4096 + 16 if kind == "nvfp4" else 4096).to(GPU)
    layer = kernels.linear(kernels.pack(weight), None)
    kernels.finish(layer)
    assert layer.product, "humming did not take the weight"
    for tokens in (1, 9, 3000):
        x = torch.randn(tokens, 4096, device=GPU).bfloat16()
        assert_below(relative_error(layer(x).float(), x.float() @ weight.dequantize().T), 0.01)


def check_attention(case, folder):
    assert_below(attention_error(case, torch.bfloat16, GPU), 0.02)


def check_experts(kind, folder):
    assert_below(experts_error(kind, 1024, torch.bfloat16, GPU), 0.01)


def check_inference(folder, gpu_memory=8, **options):
    """Runs a prefill, and then one token a step, which CUDA graphs replay. The reference is float32 on the CPU."""
    ids = random_ids(200)
    load_in_4bit = options.get("load_in_4bit", False)
    with snugfit.load(folder, dtype="float32", device="cpu", max_model_len=256, load_in_4bit=load_in_4bit) as reference:
        expected = reference.logits(ids)[0]
    torch.cuda.reset_peak_memory_stats(GPU)
    before = torch.cuda.memory_allocated(GPU)
    with snugfit.load(folder, gpu_memory=gpu_memory, **options) as model:
        for max_batched_tokens, length in [(512, 200), (1, 70)]:
            model._engine.scheduler.max_batched_tokens = max_batched_tokens
            actual = model.logits(ids[:, :length])[0]
            errors = (actual - expected[:length]).norm(dim=1) / expected[:length].norm(dim=1)
            assert_below(errors.quantile(0.8), 0.1)  # the router may tie between two experts for a token
        runner = model._engine.runner
        assert model.kernels in ("humming", "triton")
        assert model.plan.offloaded == ("gpu_layers" in options)
        if not model.plan.offloaded:
            assert runner.graphs.captured
        plain = runner.spec.blocks[-1].plain
        should_fuse = plain is not None and plain.is_llama_like and "kv_cache_dtype" not in options
        assert (runner.model.blocks[-1].fused is not None) == should_fuse
        peak = torch.cuda.max_memory_allocated(GPU) - before
        assert_below(peak, model.plan.devices[0]["total_bytes"] - CUDA_CONTEXT)


def check_family(family, folder):
    make_model(folder, family, **(FAMILIES | MOE_FAMILIES)[family])
    with snugfit.load(folder, dtype="float32", gpu_memory=8) as exact:
        assert_below(relative_error(exact.logits(random_ids(40)), stock_logits(folder, random_ids(40))), 1e-4)
    with patch.dict(os.environ, {NO_HUMMING_VARIABLE: "1"}):  # it would compile again for each family's shapes
        check_inference(folder, load_in_4bit=True)


def check_scheme(scheme, folder):
    """Calibrates on text that the model writes. Verification, repeated on the CPU, must agree."""
    source = make_model(folder / "source")
    out = folder / "out"
    report = snugfit.compress(source, out, device="cuda:0", **SCHEMES[scheme], **QUICK)
    assert report.passed, report.problems
    cpu_kl = snugfit.verify(out, against=source, device="cpu", progress=False).kl
    assert_below(abs(cpu_kl / report.kl - 1), 0.1)
    if "kv_cache_dtype" not in SCHEMES[scheme]:
        eval_kl = snugfit.eval([source, out], gpu_memory=8, progress=False).models[1].kl
        assert_below(abs(eval_kl - report.kl), 0.2 * report.kl + 1e-4)  # bfloat16 adds a little
    check_inference(out)


def check_real_size(family, folder):
    data = write_jsonl(folder / "data.jsonl", [{"text": f"{n} times {n} is {n * n}. " * 40} for n in range(40)])
    sizes = LLAMA_8B if family == "llama" else {"hidden_size": 1024}
    with GPU:
        make_model(folder / "source", family, noise=0.0, **sizes)
    compress = partial(snugfit.compress, folder / "source", folder / "out", data=data, samples=24, device="cuda:0")
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(GPU)
    min_memory = compress(dry_run=True).gpu_memory_bytes
    limited = compress(progress=False, gpu_memory=f"{min_memory}B")  # activations wait on disk
    peak = torch.cuda.max_memory_allocated(GPU)
    for options in [{}, {"gpu_layers": 1}, {"kv_cache_dtype": "fp8"}]:
        check_inference(folder / "out", **options)
    assert_below(peak, min_memory - CUDA_CONTEXT)
    assert limited.passed
    assert compress(progress=False, overwrite=True).kl == limited.kl


def all_checks():
    """Each check by its name. It takes a temporary folder."""
    groups = [
        ("compress, run and offload", check_real_size, ["llama", "mixtral"]),
        ("humming", check_humming, HUMMING_KINDS if torch.version.cuda else []),
        ("matmul", check_matmul, [*KINDS, *GGUF_TYPES]),
        ("experts", check_experts, ["int4", "int4 shuffled", "nvfp4", "Q4_K"]),
        ("attention", check_attention, ATTENTIONS),
        ("scheme", check_scheme, SCHEMES),
        ("family", check_family, FAMILIES | MOE_FAMILIES),
    ]
    checks = {}
    for name, check, cases in groups:
        for case in cases:
            checks[f"{name} {case}"] = partial(check, case)
    return checks


def is_kernel_failure(message):
    """Whether a slow path was taken because a kernel is missing or wrong, and not because the plan chose it."""
    return any(phrase in message for phrase in FAILURE_PHRASES)


class FailOnFallback(logging.Handler):
    def emit(self, record):
        assert not is_kernel_failure(record.getMessage()), record.getMessage()


def run_check(name):
    """Returns whether the check passed."""
    torch.set_num_threads(2)
    logging.getLogger("snugfit").handlers = [FailOnFallback()]
    started = time.perf_counter()
    failure = ""
    try:
        with tempfile.TemporaryDirectory() as folder:
            all_checks()[name](Path(folder))
    except Exception:
        failure = "\n" + traceback.format_exc()
    print(f"{'FAILED' if failure else 'passed'} {name}, {time.perf_counter() - started:.0f} s{failure}", flush=True)
    return not failure


def run_all(names, workers, deadline):
    """Whether each check passed. Those that had not ended by the deadline are left out."""
    with get_context("spawn").Pool(workers) as pool:
        results = {name: pool.apply_async(run_check, [name]) for name in names}
        for result in results.values():
            result.wait(max(0, deadline - time.time()))
        return {name: result.get() for name, result in results.items() if result.ready()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--until", type=float, default=time.time() + 3600, help="when to stop, in Unix time")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU here.")
    print(f"{torch.cuda.get_device_name(GPU)}, torch {torch.__version__}, triton {triton.__version__}", flush=True)
    names = list(all_checks())
    if arguments.words:
        names = [name for name in names if any(word in name for word in arguments.words)]
    free_bytes, _ = torch.cuda.mem_get_info(GPU)
    workers = max(1, min(os.cpu_count() - 2, free_bytes // BYTES_PER_WORKER))
    results = run_all(names, workers, arguments.until)
    failed = [name for name, passed in results.items() if not passed]
    unfinished = [name for name in names if name not in results]
    print(f"{len(results) - len(failed)} of {len(names)} passed.")
    if failed or unfinished:
        sys.exit(f"Failed: {', '.join(failed) or 'none'}. Out of time: {', '.join(unfinished) or 'none'}.")


if __name__ == "__main__":
    main()
