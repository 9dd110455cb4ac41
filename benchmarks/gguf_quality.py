"""snugfit's GGUF beside llama.cpp's Q4_0 with an importance matrix, from the same tokens and judged by llama.cpp."""

import argparse
import json
import re
import subprocess
from pathlib import Path

import snugfit
from common import describe_machine, print_table
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.reader import Checkpoint
from snugfit.compression.calibration_data import CalibrationSize, read_windows
from snugfit.model.tokenizer import Tokenizer

WINDOW = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--original", type=Path, required=True, help="the model as llama.cpp's own converter writes it")
    parser.add_argument("--llama-bin", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument("--calibration", type=Path, required=True, help="JSONL of WikiText articles")
    parser.add_argument("--wiki", type=Path, required=True, help="JSONL of other articles")
    parser.add_argument("--work", type=Path, required=True, help="a new folder")
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--chunks", type=int, default=15, help="windows to judge on")
    args = parser.parse_args()

    def llama(program: str, *options: object) -> str:
        command = [str(word) for word in (args.llama_bin / f"llama-{program}", *options)]
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout

    args.work.mkdir(parents=True)
    ours, theirs, text, imatrix, logits = (
        args.work / name for name in ("snugfit.gguf", "q4_0.gguf", "text.txt", "imatrix.gguf", "logits.bin")
    )
    snugfit.compress(args.model, ours, format="gguf", data=args.calibration, samples=args.samples, seq_len=WINDOW)

    source = MetaModel(Checkpoint(args.model))
    tokenizer, (windows, _) = (
        Tokenizer(source),
        read_windows(source, args.calibration, None, CalibrationSize(args.samples, WINDOW, True), 0),
    )
    text.write_text("".join(map(tokenizer.decode, windows)))
    llama("imatrix", "-m", args.original, "-f", text, "-c", WINDOW, "-o", imatrix, "--no-ppl")
    llama("quantize", "--imatrix", imatrix, args.original, theirs, "Q4_0")

    articles = (json.loads(line)["text"] for line in args.wiki.read_text().splitlines())
    text.write_text("".join(tokenizer.decode(tokenizer.encode(article)[: 2 * WINDOW]) for article in articles))
    common = ["-c", WINDOW, "-b", WINDOW, "--kl-divergence-base", logits]
    llama("perplexity", "-m", args.original, "-f", text, "--chunks", args.chunks, *common)
    rows = []
    for name, file in (("snugfit", ours), ("llama.cpp Q4_0 with an importance matrix", theirs)):
        output = llama("perplexity", "-m", file, "--kl-divergence", *common)
        kl, top = (re.search(rf"{label}:\s+(\S+ ±\s+\S+)", output)[1] for label in (r"Mean\s+KLD", "Same top p"))
        rows.append([name, f"{file.stat().st_size / 2**20:.1f}", *(" ".join(figure.split()) for figure in (kl, top))])
    print(
        f"{args.model}, {args.samples} windows of {WINDOW} to calibrate, {args.chunks} to judge. {describe_machine()}"
    )
    print_table(["", "MiB", "KL", "same top token, %"], rows)


if __name__ == "__main__":
    main()
