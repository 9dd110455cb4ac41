"""KL of every scheme beside llm-compressor's GPTQ, on the same tokens. Finished results in --work are reused."""

import json
import re
from argparse import Namespace
from pathlib import Path

import torch

from common import measure, print_table
from judge import Samples, all_samples, count_tokens, describe_sets, evaluation_sets, log_probabilities, mean_kl
from quality import make_parser, peer_command, snugfit_command, write_peer_windows
from snugfit.checkpoint.reader import Checkpoint

# Groups are of 64, because 128 does not divide SmolLM2-135M's rows of 576.
BOTH_TOOLS = [
    "--scheme W8A16 --group-size 64",
    "--scheme W4A16 --group-size 64",
    "--scheme W4A16_ASYM --group-size 64",
    "--scheme W3A16 --group-size 64",
    "--scheme W2A16 --group-size 64",
    "--scheme FP8_BLOCK --group-size 64",
    "--scheme W8A8",
    "--scheme FP8",
    "--scheme FP8_DYNAMIC",
    "--scheme NVFP4A16",
    "--scheme NVFP4",
    "--scheme MXFP4A16",
    "--scheme MXFP4",
    "--scheme FP8_DYNAMIC --kv-cache-dtype fp8",
]
SNUGFIT_ONLY = [
    "--sparsity 2:4 --scheme UNQUANTIZED",
    "--sparsity 2:4 --scheme W4A16 --group-size 64",
    "--scheme FP8 --smoothing 0.5",
    "--scheme W4A16 --group-size 32",
    "--bits 4.5",
]
WIKI_WINDOWS = 8
CHATS = 16


def compress_once(args: Namespace, source: Checkpoint, tool: str, flags: str) -> Path:
    """Returns the folder that the tool writes with these flags. One from an earlier run is reused."""
    flag_words = flags.replace("--", "").split()
    out = args.work_dir / "_".join([tool, *flag_words])
    if (out / "config.json").exists():
        return out
    command = snugfit_command(args, source, out) if tool == "snugfit" else peer_command(args, source, out, "float32")
    measure(command + flags.split(), out.with_name(f"{out.name}.log"))
    return out


def kl_cells(out: Path, logprobs_file: Path, sets: dict[str, Samples]) -> list[str]:
    """The KL on each set, which is kept beside the folder for later runs."""
    kl_file = out.with_name(f"{out.name}.json")
    if not kl_file.exists():
        expected = torch.load(logprobs_file, mmap=True)
        kl_file.write_text(json.dumps(mean_kl(expected, out, sets)))
    kl_by_set = json.loads(kl_file.read_text())
    return [f"{kl:.4f}" for kl in kl_by_set.values()]


def main() -> None:
    parser = make_parser(__doc__, folder_help="a folder for outputs and logs", default_samples=16)
    parser.add_argument("--tools", nargs="+", default=["snugfit", "llm-compressor"])
    parser.add_argument("--rows", default="", help="only rows that match this pattern")
    args = parser.parse_args()

    args.work_dir.mkdir(parents=True, exist_ok=True)
    source = Checkpoint(args.model)
    windows = write_peer_windows(args, source)
    wiki, chats = evaluation_sets(str(source.folder), args.wiki, args.gsm8k).values()
    sets = {"WikiText": wiki[::2][:WIKI_WINDOWS], "GSM8K chats": chats[:CHATS]}
    logprobs_file = args.work_dir / "original.pt"
    if not logprobs_file.exists():
        torch.save(list(log_probabilities(source.folder, all_samples(sets))), logprobs_file)

    rows = []
    for flags in BOTH_TOOLS + SNUGFIT_ONLY:
        if not re.search(args.rows, flags):
            continue
        row = [f"`{flags}`"]
        for tool in args.tools:
            if tool == "snugfit" or flags in BOTH_TOOLS:
                out = compress_once(args, source, tool, flags)
                row += kl_cells(out, logprobs_file, sets)
            else:
                row += ["-"] * len(sets)
        rows.append(row)

    print(f"{args.model}, {count_tokens(windows):,} calibration tokens")
    print(describe_sets(sets))
    kl_header = [f"{tool}, {name}" for tool in args.tools for name in sets]
    print_table(["", *kl_header], rows)


if __name__ == "__main__":
    main()
