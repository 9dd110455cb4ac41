"""Quality, time and memory of `snugfit compress` beside llm-compressor's default GPTQ, on the same tokens."""

import json
import subprocess
import sys
from pathlib import Path

from common import arguments_for_quality, describe_machine, measured, print_table
from judge import all_samples, evaluation_sets, log_probabilities, mean_kl
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.reader import Checkpoint
from snugfit.compression.calibration_data import CalibrationSize, read_windows
from snugfit.kernels.cpu.kernels import has_fast_bfloat16


def main() -> None:
    parser = arguments_for_quality(__doc__, "a new folder for outputs and logs")
    parser.add_argument("--group-size", type=int, default=64)
    parser.add_argument("--samples", type=int, default=64)
    likely_fastest_first = ["bfloat16", "float32"] if has_fast_bfloat16() else ["float32", "bfloat16"]
    parser.add_argument("--peer-dtypes", nargs="+", default=likely_fastest_first)
    args = parser.parse_args()

    args.work.mkdir(parents=True)
    source = Checkpoint(args.model)
    windows, _ = read_windows(
        MetaModel(source), args.calibration, None, CalibrationSize(args.samples, args.seq_len, True), seed=0
    )
    (args.work / "windows.json").write_text(json.dumps(windows))

    options = ["--data", args.calibration, "--samples", args.samples, "--seq-len", args.seq_len]
    ours = [sys.executable, "-m", "snugfit", "compress", source.folder, args.work / "snugfit", *options]
    runs = {"snugfit": measured([*ours, "--group-size", args.group_size], args.work / "snugfit.log")}
    fastest = float("inf")
    for dtype in args.peer_dtypes:  # a dtype is stopped once it has lost to another
        name = f"llm-compressor-{dtype}"
        peer = [args.peer_python, Path(__file__).with_name("peer_llm_compressor.py"), source.folder, args.work / name]
        runs[name] = measured(
            [*peer, args.work / "windows.json", dtype, "--group-size", args.group_size],
            args.work / f"{name}.log",
            fastest,
        )
        fastest = min(fastest, runs[name].seconds)

    finished = [name for name, run in runs.items() if run.finished]
    sets = evaluation_sets(str(source.folder), args.wiki, args.gsm8k)
    kl = {n: mean_kl(log_probabilities(source.folder, all_samples(sets)), args.work / n, sets) for n in finished}
    ask_version = "from importlib.metadata import version; print(version('llmcompressor'))"
    version = subprocess.check_output([args.peer_python, "-c", ask_version], text=True).strip()

    print(f"{args.model}, groups of {args.group_size}, {sum(map(len, windows)):,} calibration tokens")
    print(f"{describe_machine()}, llm-compressor {version}")
    print(", ".join(f"{name}: {sum(map(len, samples)):,} tokens" for name, samples in sets.items()))
    rows = [
        [name, *(f"{value:.4f}" for value in kl[name].values()), f"{run.seconds:.0f}", f"{run.peak_bytes / 2**30:.2f}"]
        if run.finished
        else [name, *["-"] * len(sets), f"stopped at {run.seconds:.0f}", "-"]
        for name, run in runs.items()
    ]
    print_table(["", *(f"KL, {name}" for name in sets), "seconds", "peak GiB"], rows)
    for name in finished[1:]:
        ratios = ", ".join(f"KL on {key} {kl['snugfit'][key] / kl[name][key]:.2f}" for key in sets)
        print(f"snugfit over {name}: {ratios}, time {runs['snugfit'].seconds / runs[name].seconds:.2f}")


if __name__ == "__main__":
    main()
