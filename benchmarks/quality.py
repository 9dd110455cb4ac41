"""The flags, calibration text and commands with which snugfit and a peer compress a model from the same tokens."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from common import SNUGFIT
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.reader import Checkpoint
from snugfit.compression.calibration_data import CalibrationSize, read_windows

PEER_SCRIPT = Path(__file__).with_name("peer_llm_compressor.py")
WINDOWS_FILE = "windows.json"


def make_parser(description: str | None, folder_help: str, default_samples: int) -> ArgumentParser:
    parser = ArgumentParser(description=description)
    parser.add_argument("model")
    parser.add_argument("--peer-python", required=True, help="the Python of an environment with llmcompressor")
    parser.add_argument("--calibration", type=Path, required=True, help="JSONL of WikiText articles")
    parser.add_argument("--wiki", type=Path, required=True, help="JSONL of other articles")
    parser.add_argument("--gsm8k", type=Path, required=True, help="JSONL of questions and answers")
    parser.add_argument("--work", dest="work_dir", type=Path, required=True, help=folder_help)
    parser.add_argument("--samples", type=int, default=default_samples)
    parser.add_argument("--seq-len", type=int, default=512)
    return parser


def calibration_windows(meta_model: MetaModel, data: Path, samples: int, seq_len: int) -> list[list[int]]:
    """The tokens that `snugfit compress` takes from the data, at its default seed."""
    size = CalibrationSize(samples, seq_len, samples_are_stated=True)
    windows, _ = read_windows(meta_model, data, column=None, size=size, seed=0)
    return windows


def write_peer_windows(args: Namespace, source: Checkpoint) -> list[list[int]]:
    """Writes snugfit's calibration tokens where `peer_command` reads them, and returns them."""
    windows = calibration_windows(MetaModel(source), args.calibration, args.samples, args.seq_len)
    (args.work_dir / WINDOWS_FILE).write_text(json.dumps(windows))
    return windows


def snugfit_command(args: Namespace, source: Checkpoint, out: Path) -> list[object]:
    data_flags = ["--data", args.calibration, "--samples", args.samples, "--seq-len", args.seq_len]
    return [*SNUGFIT, "compress", source.folder, out, *data_flags]


def peer_command(args: Namespace, source: Checkpoint, out: Path, dtype: str) -> list[object]:
    return [args.peer_python, PEER_SCRIPT, source.folder, out, args.work_dir / WINDOWS_FILE, dtype]
