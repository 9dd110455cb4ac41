"""Quality, time and memory of `snugfit compress` beside llm-compressor's GPTQ and AutoRound, on the same tokens."""

import math
import subprocess
from argparse import Namespace
from itertools import product

import torch

from common import Run, describe_machine, measure, print_table
from judge import all_samples, count_tokens, describe_sets, evaluation_sets, log_probabilities, mean_kl
from quality import make_parser, peer_command, snugfit_command, write_peer_windows
from snugfit.checkpoint.reader import Checkpoint
from snugfit.kernels.cpu.layers import has_fast_bfloat16


def run_tools(args: Namespace, source: Checkpoint) -> dict[str, Run]:
    """Runs snugfit at each effort, then the peer in each dtype. A run's name is also that of its output folder."""
    group_flags = ["--group-size", args.group_size]
    runs = {}
    for effort in args.efforts:
        name = f"snugfit-{effort}"
        command = [*snugfit_command(args, source, args.work_dir / name), *group_flags, "--effort", effort]
        runs[name] = measure(command, args.work_dir / f"{name}.log")

    fastest = math.inf  # a dtype is stopped once it has lost to another
    for dtype in args.peer_dtypes:
        name = f"llm-compressor-{dtype}"
        command = peer_command(args, source, args.work_dir / name, dtype) + group_flags
        runs[name] = measure(command, args.work_dir / f"{name}.log", timeout=fastest)
        fastest = min(fastest, runs[name].seconds)
    if args.autoround:
        command = peer_command(args, source, args.work_dir / "autoround", args.peer_dtypes[0]) + group_flags
        runs["autoround"] = measure([*command, "--autoround"], args.work_dir / "autoround.log")
    return runs


def peer_version(python: str) -> str:
    script = "from importlib.metadata import version; print(version('llmcompressor'))"
    return subprocess.check_output([python, "-c", script], text=True).strip()


def print_results(runs: dict[str, Run], kl: dict[str, dict[str, float]], set_names: list[str]) -> None:
    """`kl` has the KL on each evaluation set, for each run that finished."""
    rows = []
    for name, run in runs.items():
        if run.finished:
            kl_cells = [f"{value:.4f}" for value in kl[name].values()]
            rows.append([name, *kl_cells, f"{run.seconds:.0f}", f"{run.peak_bytes / 2**30:.2f}"])
        else:
            kl_cells = ["-"] * len(set_names)
            rows.append([name, *kl_cells, f"stopped at {run.seconds:.0f}", "-"])
    kl_header = [f"KL, {set_name}" for set_name in set_names]
    print_table(["", *kl_header, "seconds", "peak GiB"], rows)

    ours = [name for name in kl if name.startswith("snugfit")]
    peers = [name for name in kl if name not in ours]
    for name, peer in product(ours, peers):
        kl_ratios = [f"KL on {text} {kl[name][text] / kl[peer][text]:.2f}" for text in set_names]
        time_ratio = runs[name].seconds / runs[peer].seconds
        print(f"{name} over {peer}: {', '.join(kl_ratios)}, time {time_ratio:.2f}")


def main() -> None:
    parser = make_parser(__doc__, folder_help="a new folder for outputs and logs", default_samples=64)
    parser.add_argument("--group-size", type=int, default=64)
    parser.add_argument("--efforts", nargs="+", default=["default", "high"])
    parser.add_argument("--autoround", action="store_true", help="also run AutoRound, which takes hours on a CPU")
    likely_fastest_first = ["bfloat16", "float32"] if has_fast_bfloat16() else ["float32", "bfloat16"]
    parser.add_argument("--peer-dtypes", nargs="+", default=likely_fastest_first)
    args = parser.parse_args()

    args.work_dir.mkdir(parents=True)
    source = Checkpoint(args.model)
    windows = write_peer_windows(args, source)
    runs = run_tools(args, source)

    sets = evaluation_sets(str(source.folder), args.wiki, args.gsm8k)
    logprobs_file = args.work_dir / "original.pt"
    torch.save(list(log_probabilities(source.folder, all_samples(sets))), logprobs_file)
    expected = torch.load(logprobs_file, mmap=True)
    kl = {name: mean_kl(expected, args.work_dir / name, sets) for name, run in runs.items() if run.finished}

    print(f"{args.model}, groups of {args.group_size}, {count_tokens(windows):,} calibration tokens")
    print(f"{describe_machine()}, llm-compressor {peer_version(args.peer_python)}")
    print(describe_sets(sets))
    print_results(runs, kl, list(sets))


if __name__ == "__main__":
    main()
