"""Verification's figures for sound and for spoiled checkpoints, from which its limits are set."""

import argparse
import json
import math
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

import snugfit
from common import describe_machine, print_table

SOUND_CASES = [("W4A16", 128), ("W4A16", -1), ("W8A16", 128), ("W8A16", -1)]  # scheme and group size


class Fault(NamedTuple):
    suffix: str  # of the names of the tensors to change
    change: Callable[[torch.Tensor], torch.Tensor]

    def apply(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        changed = {name: self.change(tensor) for name, tensor in tensors.items() if name.endswith(self.suffix)}
        return tensors | changed


def shift_zero_points(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Adds one to every code, which is what an engine reads if it mistakes the file's convention for zero points."""
    ones = 0x11 if bits == 4 else 0x01
    return (words.view(torch.uint8) + ones).view(torch.int32)


def make_faults(num_layers: int, bits: int) -> dict[str, Fault]:
    first = "layers.0."
    middle = f"layers.{num_layers // 2}."
    last = f"layers.{num_layers - 1}."
    return {
        "first q_proj, scales times 8": Fault(first + "self_attn.q_proj.weight_scale", lambda t: t * 8),
        "middle down_proj, scales times 8": Fault(middle + "mlp.down_proj.weight_scale", lambda t: t * 8),
        "last v_proj, scales times 2": Fault(last + "self_attn.v_proj.weight_scale", lambda t: t * 2),
        "middle o_proj, scales zero": Fault(middle + "self_attn.o_proj.weight_scale", lambda t: t * 0),
        "middle k_proj, signs of scales lost": Fault(middle + "self_attn.k_proj.weight_scale", lambda t: t.abs()),
        "middle up_proj, rows shifted": Fault(middle + "mlp.up_proj.weight_packed", lambda t: t.roll(1, 0)),
        "middle norm times 4": Fault(middle + "post_attention_layernorm.weight", lambda t: t * 4),
        "every zero point off by one": Fault("weight_packed", lambda t: shift_zero_points(t, bits)),
    }


def worst(values: Iterable[float | None]) -> float:
    """A verdict holds None where a figure is not finite."""
    return max(math.inf if value is None else value for value in values)


def verdict_row(name: str, verdict: dict, vocab_size: int) -> list[str]:
    loss = math.log(verdict["perplexity"] or math.inf)
    uniform_loss = math.log(vocab_size)
    return [
        name,
        f"{worst([verdict['kl']]):.3g}",
        f"{worst(verdict['block_errors']):.3g}",
        f"{worst(verdict['layer_errors'].values()):.3g}",
        f"{loss / uniform_loss:.2f}",
        "passed" if verdict["passed"] else "failed",
    ]


def spoiled_rows(folder: Path, source: str, bits: int) -> list[list[str]]:
    config = json.loads((folder / "config.json").read_text())
    tensors = load_file(folder / "model.safetensors")
    spoiled = shutil.copytree(folder, folder.with_name("spoiled"), dirs_exist_ok=True)
    (spoiled / "snugfit.json").unlink()  # its checksums would give every fault away
    rows = []
    for name, fault in make_faults(config["num_hidden_layers"], bits).items():
        save_file(fault.apply(tensors), spoiled / "model.safetensors")
        verdict = snugfit.verify(spoiled, against=source, progress=False)
        rows.append(verdict_row(f"{bits} bits, {name}", verdict.to_dict(), config["vocab_size"]))
    return rows


def recorded_row(folder: Path) -> list[str]:
    """The row for the verdict that `compress` stored in the folder."""
    config = json.loads((folder / "config.json").read_text())
    record = json.loads((folder / "snugfit.json").read_text())
    report = record["report"]
    name = f"{folder.name}: {report['scheme']}, group {report['group_size']}, {record['settings']['algorithm']}"
    return verdict_row(name, report, config["vocab_size"])


def sound_and_spoiled_rows(source: str, work_dir: Path) -> list[list[str]]:
    rows = []
    for scheme, group_size in SOUND_CASES:
        folder = work_dir / f"{Path(source).name}-{scheme}-{group_size}"
        snugfit.compress(source, folder, scheme=scheme, group_size=group_size, algorithm="rtn", overwrite=True)
        rows.append(recorded_row(folder))
        if group_size > 0:
            rows += spoiled_rows(folder, source, bits=int(scheme[1]))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spoil", metavar="MODEL", help="round this to nearest in several ways, then spoil it")
    parser.add_argument("--made", type=Path, nargs="+", default=[], help="other outputs of compress, to list")
    parser.add_argument("--work", dest="work_dir", type=Path, default=Path("build/thresholds"))
    args = parser.parse_args()

    rows = [recorded_row(folder) for folder in args.made]
    if args.spoil:
        rows += sound_and_spoiled_rows(args.spoil, args.work_dir)
    print(describe_machine())
    print_table(["checkpoint", "KL", "worst block", "worst layer", "loss over uniform", "verdict"], rows)


if __name__ == "__main__":
    main()
