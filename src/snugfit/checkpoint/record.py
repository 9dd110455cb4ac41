"""snugfit.json: how a checkpoint was made, what its verification found, and checksums of the verified tensors."""

from pathlib import Path
from typing import Any

from snugfit.checkpoint.jsonfile import read_json, write_json
from snugfit.checkpoint.reader import Checkpoint
from snugfit.utils.errors import InputError

RECORD = "snugfit.json"
CARD = "README.md"
SOURCE_CARD = "SOURCE_README.md"
REPORT_PAGE = "snugfit-report.html"
VERSION = 1
KL_CEILING = 0.75  # above it, answers stop making sense, whatever the scheme


def write_record(folder: Path, checksums: dict[str, int], **sections: Any) -> None:
    write_json(folder / RECORD, {"version": VERSION, **sections, "crc32": dict(sorted(checksums.items()))})


def read_record(folder: Path) -> dict[str, Any] | None:
    path = folder / RECORD
    if not path.is_file():
        return None
    record = read_json(path)
    if record.get("version") != VERSION:
        raise InputError(f"{path} has version {record.get('version')}; this snugfit reads {VERSION}. Upgrade snugfit.")
    if not isinstance(record.get("crc32"), dict):
        raise InputError(f"{path} is damaged: it has no crc32 table. Remove the file to check the model without it.")
    return record


def recorded_failure(folder: Path) -> list[str]:
    """The reasons why the model is marked as failed, or an empty list if it is not."""
    record = read_record(folder) or {}
    report = record.get("report")
    if not isinstance(report, dict):
        return []
    if report.get("passed") is not False:
        return _above_ceiling(report.get("kl"))
    problems = report.get("problems")
    if not problems or not isinstance(problems, list):
        return [f"{RECORD} gives no reason."]
    return [str(problem) for problem in problems]


def _above_ceiling(kl: Any) -> list[str]:
    """Fails a model whose KL is above the ceiling. Releases that had no ceiling recorded such a model as passed."""
    if not isinstance(kl, int | float) or kl <= KL_CEILING:
        return []
    return [
        f"The model is too lossy: KL to the source is {kl:.3g}, and the ceiling is {KL_CEILING}. "
        "Compress the original again with a finer --scheme."
    ]


def changed_tensors(checkpoint: Checkpoint, record: dict[str, Any]) -> list[str]:
    tensors = (checkpoint.base or checkpoint).tensors  # an adapter's record is its base's
    return [
        name
        for name, recorded in record["crc32"].items()
        if name not in tensors or tensors[name].checksum() != recorded
    ]


def require_unchanged(checkpoint: Checkpoint) -> None:
    """Refuses tensors that no longer match their checksums. The output's new checksums would hide the damage."""
    record = read_record(checkpoint.folder)
    changed = changed_tensors(checkpoint, record) if record else []
    if changed:
        raise InputError(
            f"{changed[0]} has changed or gone since snugfit wrote {checkpoint.folder}. "
            f"Get the model again. If you changed it on purpose, remove its {RECORD}."
        )
