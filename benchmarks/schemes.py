"""KL of every scheme beside llm-compressor's GPTQ, on the same tokens. Finished results in --work are reused."""

import json
import re
import sys
from pathlib import Path

import torch

from common import arguments_for_quality, measured, print_table
from judge import all_samples, evaluation_sets, log_probabilities, mean_kl
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.reader import Checkpoint
from snugfit.compression.calibration_data import CalibrationSize, read_windows

# 128 does not divide SmolLM2-135M's rows of 576.
BOTH = [
    *(f"--scheme {name} --group-size 64" for name in ("W8A16", "W4A16", "W4A16_ASYM", "W3A16", "W2A16", "FP8_BLOCK")),
    *(f"--scheme {name}" for name in ("W8A8", "FP8", "FP8_DYNAMIC", "NVFP4A16", "NVFP4", "MXFP4A16", "MXFP4")),
    "--scheme FP8_DYNAMIC --kv-cache-dtype fp8",
]
OURS_ALONE = [
    "--sparsity 2:4 --scheme UNQUANTIZED",
    "--sparsity 2:4 --scheme W4A16 --group-size 64",
    "--scheme W4A16 --group-size 32",
    "--bits 4.5",
]
WIKI_WINDOWS, CHATS = 8, 16


def main() -> None:
    parser = arguments_for_quality(__doc__, "a folder for outputs and logs")
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--tools", nargs="+", default=["snugfit", "llm-compressor"])
    parser.add_argument("--rows", default="", help="only rows that match this pattern")
    args = parser.parse_args()

    args.work.mkdir(parents=True, exist_ok=True)
    source = Checkpoint(args.model)
    windows, _ = read_windows(
        MetaModel(source), args.calibration, None, CalibrationSize(args.samples, args.seq_len, True), seed=0
    )
    (args.work / "windows.json").write_text(json.dumps(windows))
    wiki, chats = evaluation_sets(str(source.folder), args.wiki, args.gsm8k).values()
    sets = {"WikiText": wiki[::2][:WIKI_WINDOWS], "GSM8K chats": chats[:CHATS]}
    if not (original := args.work / "original.pt").exists():
        torch.save(list(log_probabilities(source.folder, all_samples(sets))), original)

    def result(tool: str, flags: str) -> list[str]:
        out = args.work / "_".join([tool, *flags.replace("--", "").split()])
        figures = out.with_name(f"{out.name}.json")
        if not (out / "config.json").exists():
            if tool == "snugfit":
                data = ["--data", args.calibration, "--samples", args.samples, "--seq-len", args.seq_len]
                command = [sys.executable, "-m", "snugfit", "compress", source.folder, out, *data]
            else:
                script = Path(__file__).with_name("peer_llm_compressor.py")
                command = [args.peer_python, script, source.folder, out, args.work / "windows.json", "float32"]
            measured([*command, *flags.split()], out.with_name(f"{out.name}.log"))
        if not figures.exists():
            figures.write_text(json.dumps(mean_kl(torch.load(original, mmap=True), out, sets)))
        return [f"{kl:.4f}" for kl in json.loads(figures.read_text()).values()]

    def cells(tool: str, flags: str) -> list[str]:
        return result(tool, flags) if tool == "snugfit" or flags in BOTH else ["-"] * len(sets)

    rows = [
        [f"`{flags}`", *(cell for tool in args.tools for cell in cells(tool, flags))]
        for flags in BOTH + OURS_ALONE
        if re.search(args.rows, flags)
    ]
    print(f"{args.model}, {sum(map(len, windows)):,} calibration tokens")
    print(", ".join(f"{name}: {sum(map(len, samples)):,} tokens" for name, samples in sets.items()))
    print_table(["", *(f"{tool}, {name}" for tool in args.tools for name in sets)], rows)


if __name__ == "__main__":
    main()
