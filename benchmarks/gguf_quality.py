"""snugfit's GGUF files beside llama.cpp's with an importance matrix, from the same tokens and judged by llama.cpp.

What llama.cpp makes is kept in the work folder, and used again by a later run with the same settings.
"""

import argparse
import re
import subprocess
from pathlib import Path

import torch

import snugfit
from common import describe_machine, print_table, read_articles
from quality import calibration_windows
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.reader import Checkpoint
from snugfit.model.tokenizer import Tokenizer

WINDOW_TOKENS = 512


class LlamaCpp:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.meta_model = MetaModel(Checkpoint(args.model))
        self.tokenizer = Tokenizer(self.meta_model)
        self.calibrated_dir = args.work_dir / f"{args.calibration.stem}-{args.samples}"
        self.calibrated_dir.mkdir(parents=True, exist_ok=True)
        self.judging = f"{args.wiki.stem}-{args.chunks}"

    def quantized(self, scheme: str) -> Path:
        out = self.calibrated_dir / f"llama.cpp-{scheme}.gguf"
        if not out.exists():
            options = ["--imatrix", self._imatrix(), self.args.original, _partial(out), scheme, torch.get_num_threads()]
            self._run("llama-quantize", *options)
            _partial(out).rename(out)
        return out

    def judgement(self, file: Path) -> str:
        """llama-perplexity's output for the file. It is kept until the file changes."""
        kept = file.with_suffix(f".{self.judging}.txt")
        if not kept.exists() or kept.stat().st_mtime < file.stat().st_mtime:
            options = ["--kl-divergence-base", self._original_logits(), "--kl-divergence"]
            kept.write_text(self._run("llama-perplexity", *_model_options(file), *options))
        return kept.read_text()

    def _imatrix(self) -> Path:
        out = self.calibrated_dir / "imatrix.gguf"
        if not out.exists():
            windows = calibration_windows(self.meta_model, self.args.calibration, self.args.samples, WINDOW_TOKENS)
            text_file = self._text_file("calibration.txt", windows)
            options = ["-f", text_file, "-o", _partial(out), "--no-ppl"]
            self._run("llama-imatrix", *_model_options(self.args.original), *options)
            _partial(out).rename(out)
        return out

    def _original_logits(self) -> Path:
        out = self.args.work_dir / f"{self.judging}.logits"
        if not out.exists():
            openings = [self.tokenizer.encode(text)[: 2 * WINDOW_TOKENS] for text in read_articles(self.args.wiki)]
            text_file = self._text_file("evaluation.txt", openings)
            options = ["-f", text_file, "--chunks", self.args.chunks, "--kl-divergence-base", _partial(out)]
            self._run("llama-perplexity", *_model_options(self.args.original), *options)
            _partial(out).rename(out)
        return out

    def _text_file(self, name: str, windows: list[list[int]]) -> Path:
        path = self.args.work_dir / name
        path.write_text("".join(self.tokenizer.decode(window) for window in windows))
        return path

    def _run(self, program: str, *options: object) -> str:
        command = [str(word) for word in (self.args.llama_bin / program, *options)]
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout


def _partial(path: Path) -> Path:
    return path.with_stem(f"{path.stem}-partial")


def _model_options(file: Path) -> list[object]:
    return ["-m", file, "-c", WINDOW_TOKENS, "-b", WINDOW_TOKENS, "-t", torch.get_num_threads()]


def find_figure(output: str, label_pattern: str) -> tuple[float, float]:
    """The mean and the standard error that follow a label in llama-perplexity's output."""
    match = re.search(rf"{label_pattern}:\s+(\S+) ±\s+(\S+)", output)
    return float(match[1]), float(match[2])


def compressed(args: argparse.Namespace, scheme: str, folder: Path) -> Path:
    out = folder / f"snugfit-{scheme}.gguf"
    if not (args.reuse and out.exists()):
        calibration = {"data": args.calibration, "samples": args.samples, "seq_len": WINDOW_TOKENS}
        report = snugfit.compress(args.model, out, scheme=scheme, overwrite=True, **calibration)
        print(f"{scheme}: {report.seconds:.0f} s, {report.schemes}, passed: {report.passed}", flush=True)
    return out


def rows_for(scheme: str, files: dict[str, Path], llama: LlamaCpp) -> list[list[str]]:
    rows = []
    kls = []
    for maker, file in files.items():
        output = llama.judgement(file)
        kl, kl_error = find_figure(output, r"Mean\s+KLD")
        top1, _ = find_figure(output, "Same top p")
        rows.append([f"{scheme}, {maker}", f"{file.stat().st_size:,}", f"{kl:.4f} ± {kl_error:.4f}", f"{top1:.1f}"])
        kls.append(kl)
    size, peer_size = (file.stat().st_size for file in files.values())
    return [*rows, ["ratio", f"{size / peer_size:.5f}", f"{kls[0] / kls[1]:.2f}", ""]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--schemes", nargs="+", default=["Q4_K_M", "Q3_K_M"])
    parser.add_argument("--original", type=Path, required=True, help="the model as llama.cpp's own converter writes it")
    parser.add_argument("--llama-bin", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument("--calibration", type=Path, required=True, help="JSONL of WikiText articles")
    parser.add_argument("--wiki", type=Path, required=True, help="JSONL of other articles")
    parser.add_argument("--work", dest="work_dir", type=Path, required=True, help="a folder for this model alone")
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--chunks", type=int, default=15, help="windows to judge on")
    parser.add_argument("--reuse", action="store_true", help="keep snugfit's files from an earlier run too")
    parser.add_argument("--only-llama", action="store_true", help="only make and judge llama.cpp's files")
    args = parser.parse_args()

    llama = LlamaCpp(args)
    print(f"{args.model}, {args.samples} windows of {WINDOW_TOKENS} to calibrate, {args.chunks} to judge.")
    print(describe_machine())
    for scheme in map(str.upper, args.schemes):
        if args.only_llama:
            print(scheme, find_figure(llama.judgement(llama.quantized(scheme)), r"Mean\s+KLD"))
            continue
        files = {"snugfit": compressed(args, scheme, llama.calibrated_dir), "llama.cpp": llama.quantized(scheme)}
        print_table(["", "bytes", "KL", "same top token, %"], rows_for(scheme, files, llama))


if __name__ == "__main__":
    main()
