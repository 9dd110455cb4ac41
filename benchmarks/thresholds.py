"""The proof's figures for sound and for spoiled checkpoints, from which its limits are set."""

import argparse
import json
import math
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import snugfit
from common import describe_machine, print_table

SOUND = [("W4A16", 128), ("W4A16", -1), ("W8A16", 128), ("W8A16", -1)]


def shift_zero_points(words: torch.Tensor, bits: int) -> torch.Tensor:
    """As an engine reads a file whose zero convention it mistakes."""
    one = 0x11 if bits == 4 else 0x01
    return (words.view(torch.uint8) + one).view(torch.int32)


def faults(layers: int, bits: int) -> dict[str, tuple[str, object]]:
    """For each: the end of the names of the tensors to change, and how."""
    first, middle, last = (f"layers.{index}." for index in (0, layers // 2, layers - 1))
    return {
        "first q_proj, scales times 8": (first + "self_attn.q_proj.weight_scale", lambda t: t * 8),
        "middle down_proj, scales times 8": (middle + "mlp.down_proj.weight_scale", lambda t: t * 8),
        "last v_proj, scales times 2": (last + "self_attn.v_proj.weight_scale", lambda t: t * 2),
        "middle o_proj, scales zero": (middle + "self_attn.o_proj.weight_scale", lambda t: t * 0),
        "middle k_proj, signs of scales lost": (middle + "self_attn.k_proj.weight_scale", lambda t: t.abs()),
        "middle up_proj, rows shifted": (middle + "mlp.up_proj.weight_packed", lambda t: t.roll(1, 0)),
        "middle norm times 4": (middle + "post_attention_layernorm.weight", lambda t: t * 4),
        "every zero point off by one": ("weight_packed", lambda t: shift_zero_points(t, bits)),
    }


def row(name: str, verdict: dict, vocabulary: int) -> list[str]:
    def worst(values) -> str:
        return f"{max(math.inf if value is None else value for value in values):.3g}"

    figures = worst([verdict["kl"]]), worst(verdict["block_errors"]), worst(verdict["layer_errors"].values())
    rng = math.log(verdict["perplexity"] or math.inf) / math.log(vocabulary)
    return [name, *figures, f"{rng:.2f}", "passed" if verdict["passed"] else "failed"]


def spoiled_rows(folder: Path, source: str, bits: int) -> list[list[str]]:
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    copy = shutil.copytree(folder, folder.with_name("spoiled"), dirs_exist_ok=True)
    (copy / "snugfit.json").unlink()  # its checksums would give every fault away
    rows = []
    for fault, (ending, change) in faults(config["num_hidden_layers"], bits).items():
        save_file({n: change(t) if n.endswith(ending) else t for n, t in tensors.items()}, copy / "model.safetensors")
        verdict = snugfit.verify(copy, against=source, progress=False)
        rows.append(row(f"{bits} bits, {fault}", verdict.to_dict(), config["vocab_size"]))
    return rows


def recorded_row(folder: Path) -> list[str]:
    record, config = (json.loads((folder / name).read_text()) for name in ("snugfit.json", "config.json"))
    report = record["report"]
    name = f"{folder.name}: {report['scheme']}, group {report['group_size']}, {record['settings']['algorithm']}"
    return row(name, report, config["vocab_size"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spoil", metavar="MODEL", help="round this to nearest in several ways, then spoil it")
    parser.add_argument("--made", type=Path, nargs="+", default=[], help="other outputs of compress, to list")
    parser.add_argument("--work", type=Path, default=Path("build/thresholds"))
    args = parser.parse_args()

    rows = [recorded_row(folder) for folder in args.made]
    for scheme, group_size in SOUND if args.spoil else []:
        folder = args.work / f"{Path(args.spoil).name}-{scheme}-{group_size}"
        snugfit.compress(args.spoil, folder, scheme=scheme, group_size=group_size, algorithm="rtn", overwrite=True)
        rows.append(recorded_row(folder))
        if group_size > 0:
            rows += spoiled_rows(folder, args.spoil, bits=int(scheme[1]))
    print(describe_machine())
    print_table(["checkpoint", "KL", "worst block", "worst layer", "loss over chance", "verdict"], rows)


if __name__ == "__main__":
    main()
