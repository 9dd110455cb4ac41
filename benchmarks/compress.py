"""Quality, time and memory of `snugfit compress` beside llm-compressor's default GPTQ, on the same tokens."""

import math
import subprocess
from argparse import Namespace

from common import Run, describe_machine, measure, print_table
from judge import all_samples, count_tokens, describe_sets, evaluation_sets, log_probabilities, mean_kl
from quality import make_parser, peer_command, snugfit_command, write_peer_windows
from snugfit.checkpoint.reader import Checkpoint
from snugfit.kernels.cpu.kernels import has_fast_bfloat16


def run_tools(args: Namespace, source: Checkpoint) -> dict[str, Run]:
    """Runs snugfit, then the peer in each dtype. A run's name is also that of its output folder."""
    group_flags = ["--group-size", args.group_size]
    command = snugfit_command(args, source, args.work_dir / "snugfit") + group_flags
    runs = {"snugfit": measure(command, args.work_dir / "snugfit.log")}

    fastest = math.inf  # a dtype is stopped once it has lost to another
    for dtype in args.peer_dtypes:
        name = f"llm-compressor-{dtype}"
        command = peer_command(args, source, args.work_dir / name, dtype) + group_flags
        runs[name] = measure(command, args.work_dir / f"{name}.log", timeout=fastest)
        fastest = min(fastest, runs[name].seconds)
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

    for peer in kl:
        if peer == "snugfit":
            continue
        kl_ratios = [f"KL on {name} {kl['snugfit'][name] / kl[peer][name]:.2f}" for name in set_names]
        time_ratio = runs["snugfit"].seconds / runs[peer].seconds
        print(f"snugfit over {peer}: {', '.join(kl_ratios)}, time {time_ratio:.2f}")


def main() -> None:
    parser = make_parser(__doc__, folder_help="a new folder for outputs and logs", default_samples=64)
    parser.add_argument("--group-size", type=int, default=64)
    likely_fastest_first = ["bfloat16", "float32"] if has_fast_bfloat16() else ["float32", "bfloat16"]
    parser.add_argument("--peer-dtypes", nargs="+", default=likely_fastest_first)
    args = parser.parse_args()

    args.work_dir.mkdir(parents=True)
    source = Checkpoint(args.model)
    windows = write_peer_windows(args, source)
    runs = run_tools(args, source)

    sets = evaluation_sets(str(source.folder), args.wiki, args.gsm8k)
    kl = {}
    for name, run in runs.items():
        if run.finished:
            expected = log_probabilities(source.folder, all_samples(sets))
            kl[name] = mean_kl(expected, args.work_dir / name, sets)

    print(f"{args.model}, groups of {args.group_size}, {count_tokens(windows):,} calibration tokens")
    print(f"{describe_machine()}, llm-compressor {peer_version(args.peer_python)}")
    print(describe_sets(sets))
    print_results(runs, kl, list(sets))


if __name__ == "__main__":
    main()
