"""snugfit's GGUF beside llama.cpp's Q4_0 with an importance matrix, from the same tokens and judged by llama.cpp."""

import argparse
import re
import subprocess
from pathlib import Path

import snugfit
from common import describe_machine, print_table, read_articles
from quality import calibration_windows
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.reader import Checkpoint
from snugfit.model.tokenizer import Tokenizer

WINDOW_TOKENS = 512


def run_llama(program: Path, *options: object) -> str:
    command = [str(word) for word in (program, *options)]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout


def quantize_with_llama(args: argparse.Namespace, calibration_text: str, out: Path) -> None:
    text_file = args.work_dir / "calibration.txt"
    text_file.write_text(calibration_text)
    imatrix = args.work_dir / "imatrix.gguf"
    options = ["-m", args.original, "-f", text_file, "-c", WINDOW_TOKENS, "-o", imatrix, "--no-ppl"]
    run_llama(args.llama_bin / "llama-imatrix", *options)
    run_llama(args.llama_bin / "llama-quantize", "--imatrix", imatrix, args.original, out, "Q4_0")


def find_figure(output: str, label_pattern: str) -> str:
    """The `mean ± error` that follows a label in llama-perplexity's output."""
    figure = re.search(rf"{label_pattern}:\s+(\S+ ±\s+\S+)", output)[1]
    return " ".join(figure.split())


def quality_rows(args: argparse.Namespace, evaluation_text: str, files: dict[str, Path]) -> list[list[str]]:
    text_file = args.work_dir / "evaluation.txt"
    text_file.write_text(evaluation_text)
    perplexity = args.llama_bin / "llama-perplexity"
    options = ["-c", WINDOW_TOKENS, "-b", WINDOW_TOKENS, "--kl-divergence-base", args.work_dir / "logits.bin"]
    # This run writes the original's logits, and the later ones compare with them.
    run_llama(perplexity, "-m", args.original, "-f", text_file, "--chunks", args.chunks, *options)

    rows = []
    for name, file in files.items():
        output = run_llama(perplexity, "-m", file, "--kl-divergence", *options)
        kl = find_figure(output, r"Mean\s+KLD")
        top1 = find_figure(output, "Same top p")
        rows.append([name, f"{file.stat().st_size / 2**20:.1f}", kl, top1])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--original", type=Path, required=True, help="the model as llama.cpp's own converter writes it")
    parser.add_argument("--llama-bin", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument("--calibration", type=Path, required=True, help="JSONL of WikiText articles")
    parser.add_argument("--wiki", type=Path, required=True, help="JSONL of other articles")
    parser.add_argument("--work", dest="work_dir", type=Path, required=True, help="a new folder")
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--chunks", type=int, default=15, help="windows to judge on")
    args = parser.parse_args()

    args.work_dir.mkdir(parents=True)
    snugfit_gguf = args.work_dir / "snugfit.gguf"
    snugfit.compress(
        args.model, snugfit_gguf, format="gguf", data=args.calibration, samples=args.samples, seq_len=WINDOW_TOKENS
    )

    meta_model = MetaModel(Checkpoint(args.model))
    tokenizer = Tokenizer(meta_model)
    windows = calibration_windows(meta_model, args.calibration, args.samples, WINDOW_TOKENS)
    calibration_text = "".join(tokenizer.decode(window) for window in windows)
    llama_gguf = args.work_dir / "q4_0.gguf"
    quantize_with_llama(args, calibration_text, llama_gguf)

    openings = [tokenizer.encode(article)[: 2 * WINDOW_TOKENS] for article in read_articles(args.wiki)]
    evaluation_text = "".join(tokenizer.decode(ids) for ids in openings)
    files = {"snugfit": snugfit_gguf, "llama.cpp Q4_0 with an importance matrix": llama_gguf}
    rows = quality_rows(args, evaluation_text, files)

    print(f"{args.model}, {args.samples} windows of {WINDOW_TOKENS} to calibrate, {args.chunks} to judge.")
    print(describe_machine())
    print_table(["", "MiB", "KL", "same top token, %"], rows)


if __name__ == "__main__":
    main()
