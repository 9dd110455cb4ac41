"""Quantize a model, write it, and prove that it still works."""

import os
from argparse import SUPPRESS, ArgumentParser
from typing import Any

import snugfit
from snugfit.cli.terminal import is_first_rank, print_json, show
from snugfit.cli.verify import show_verdict
from snugfit.utils.units import format_duration, format_size

EXAMPLES = """
snugfit compress HuggingFaceTB/SmolLM2-135M-Instruct out
snugfit compress MODEL out --scheme W8A8 --data chats.jsonl --for vllm
snugfit compress MODEL out --effort high --data texts.jsonl
snugfit compress MODEL out.gguf --scheme Q5_K_M
snugfit compress MODEL out --fit --gpu-memory 12
snugfit compress MODEL out --max-memory 8GiB --dry-run
"""


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("out", metavar="OUT", help="the folder to write, or a file whose name ends in .gguf")
    add(
        "--scheme",
        help="W4A16 (default), W4A16_ASYM, W2A16 to W8A16, W8A8, W4A8, FP8, FP8_DYNAMIC, FP8_BLOCK, NVFP4, "
        "NVFP4A16, MXFP4, MXFP4A16 or UNQUANTIZED; in GGUF, Q4_K_M (default), Q3_K_M, IQ4_XS, Q5_K_M, Q6_K or Q8_0",
    )
    add("--group-size", type=int, metavar="N", help="weights that share a scale: 128 (default), 64, 32, -1 for a row")
    add("--bits", type=float, help="mixed precision with this mean of bits a weight, scales included")
    add("--sparsity", metavar="2:4", help="prune two of every four weights; alone, with --scheme UNQUANTIZED")
    add(
        "--smoothing",
        type=float,
        metavar="STRENGTH",
        help="0 to 1 (default: 0.5 where activations need it, 0.4 in GGUF)",
    )
    add("--kv-cache-dtype", metavar="fp8", help="also write the scales of an FP8 KV cache")
    add("--recipe", metavar="FILE", help="llm-compressor's YAML, in place of the flags above")
    add("--format", help="compressed-tensors (default), gptq, awq, fp8 or gguf")
    add("--for", dest="engine", metavar="ENGINE", help="whatever it loads: vllm, lmdeploy, transformers or llama.cpp")
    add("--algorithm", help="auto (default) calibrates; rtn rounds to nearest, which is quick and less exact")
    add("--effort", help="high loses less than the default, and takes about 3 times as long")
    add("--ignore", action="extend", nargs="+", metavar="PATTERN", help="layers to leave in float: a name, glob or re:")
    add("--quantize-embedding", action="store_true", help="quantize the embedding too, which few engines load")
    add("--quantize-vision", action="store_true", help="quantize the vision encoder and projector too")
    add("--positive-scales", action="store_true", help="keep every scale positive")
    add(
        "--data",
        metavar="FILE",
        help="calibration text: a file or a Hugging Face data set; by default the model writes its own",
    )
    add("--samples", type=int, metavar="N", help="calibration windows (default: 64, more for wide models)")
    add("--seq-len", type=int, metavar="N", help="tokens in a window (default: 512, or 256 with no --data)")
    add("--seed", type=int, metavar="N", help="chooses the windows (default: 0)")
    add("--max-memory", metavar="SIZE", help="the process's memory limit, such as 1.5GiB (default: what is free)")
    add("--gpu-memory", metavar="SIZE", help="its GPU memory limit, or with --fit the GPUs to run on")
    add("--tensor-parallel-size", "-tp", "--tp", type=int, metavar="N", help="choose groups that N ranks shard evenly")
    add("--fit", action="store_true", help="choose the most bits that fit the machine that the memory flags describe")
    add("--cpu-memory", metavar="SIZE", help="with --fit, as for plan; so are the next four")
    add("--max-model-len", metavar="N", help="the context to leave KV cache for (default: 4096)")
    add("--max-num-seqs", type=int, metavar="N")
    add("--pipeline-parallel-size", "-pp", type=int, metavar="N")
    add("--gpu-memory-utilization", type=float, metavar="FRACTION")
    add("--disk", action="store_true", help=SUPPRESS)  # so that it is refused with the reason
    add("--copy", action="append", metavar="PATTERN", help="also copy these files of MODEL, which it does not need")
    add("--push-to-hub", metavar="OWNER/NAME", help="upload the model to Hugging Face if it passes, as a private one")
    add("--public", action="store_true", help="with --push-to-hub, publish it")
    add("--dry-run", action="store_true", help="only print the memory, disk and time; config.json is enough")
    add(
        "--overwrite",
        action="store_true",
        help="replace the checkpoint in OUT, or an unfinished run with other settings",
    )


def execute(options: dict[str, Any], as_json: bool) -> int:
    # torch reads this as it starts. In small pages, faults on fresh activations take a fifth of a large model's run.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    result: Any = snugfit.compress(**options)
    is_dry_run = options.get("dry_run")
    if is_first_rank():
        if as_json:
            print_json(result.to_dict())
        elif is_dry_run:
            _show_estimate(result)
        else:
            _show_report(result, options["out"])
    succeeded = result.fits if is_dry_run else result.passed
    return 0 if succeeded else 1


def _show_estimate(estimate: "snugfit.Estimate") -> None:
    gpu = f", and {format_size(estimate.gpu_memory_bytes)} on the GPU" if estimate.gpu_memory_bytes else ""
    show(f"memory  {format_size(estimate.peak_memory_bytes)} at most{gpu}")
    show(f"disk    {format_size(estimate.disk_bytes)}, of which the model keeps {format_size(estimate.bytes)}")
    show(f"time    roughly {format_duration(estimate.seconds)}, with {_calibration(estimate)}")
    if estimate.problem:
        show(estimate.problem)


def _show_report(report: "snugfit.Report", out: str) -> None:
    sparse = f", {report.sparsity} sparse" if report.sparsity else ""
    show(f"{out}: {report.format} {report.scheme}{sparse}, {report.bits_per_weight:.2f} bits a weight")
    for scheme, num_layers in report.schemes.items():
        label = f"{num_layers} layers"
        show(f"  {label:<16} {scheme}")
    show(f"  size             {format_size(report.bytes)}, from {format_size(report.source_bytes)}")
    memory = format_size(report.peak_memory_bytes)
    show(f"  took             {report.seconds:.0f} s, {memory} of memory, {_calibration(report)}")
    if report.expert_tokens:
        _show_experts(report)
    show_verdict(report)


def _show_experts(report: "snugfit.Report") -> None:
    """The calibration tokens that were routed to the experts, and how many experts needed more."""
    experts = report.expert_tokens.values()
    routed = [tokens["routed"] for tokens in experts]
    borrowers = [tokens for tokens in experts if tokens["borrowed"] > 0]
    sent = f"sent {min(routed):,} to {max(routed):,} tokens"
    show(f"  experts          {len(experts)}, {sent}; {len(borrowers)} borrowed more")


def _calibration(result: "snugfit.Report | snugfit.Estimate") -> str:
    return f"{result.calibration_tokens:,} calibration tokens" if result.calibration_tokens else "no calibration"
