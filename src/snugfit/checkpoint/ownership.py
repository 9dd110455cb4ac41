"""Tells which files in a folder belong to a checkpoint. A doubtful file is taken to be the user's."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from snugfit.checkpoint import sidefiles
from snugfit.checkpoint.copying import NEWER_SOURCE_CARD
from snugfit.checkpoint.header import read_header
from snugfit.checkpoint.jsonfile import read_json
from snugfit.checkpoint.modelcode import code_files
from snugfit.checkpoint.reader import CONFIG, leaves_folder
from snugfit.checkpoint.record import CARD, RECORD, REPORT_PAGE, SOURCE_CARD
from snugfit.checkpoint.sidefiles import files_named, is_named
from snugfit.utils.errors import InputError

GGUF_FILE = "model.gguf"  # inside the output folder, unless the output is itself named .gguf
_BESIDE_WEIGHTS = (
    *sidefiles.TOKENIZER,
    *sidefiles.TEMPLATES,
    *sidefiles.SETTINGS,
    *sidefiles.INDEXES,
    *sidefiles.QUANTIZATION_CONFIGS,
)
_AMBIGUOUS = ("vocab.txt", "*.tiktoken")  # as likely to be the user's


def holds_checkpoint(folder: Path) -> bool:
    record = _record(folder)
    if _is_gguf_folder(folder, record):
        return True
    config = _json_or_empty(folder / CONFIG)
    is_described = bool(record.get("crc32")) or "model_type" in config or "architectures" in config
    return is_described and bool(_weight_files(folder))


def checkpoint_files(folder: Path) -> list[Path]:
    """The files that --overwrite may delete, as relative paths. There are none unless the folder holds a checkpoint."""
    if not holds_checkpoint(folder):
        return []
    record = _record(folder)
    has_digests = isinstance(record.get("files"), dict)
    found = {Path(RECORD), *_unedited_files(folder, record)}
    if _is_gguf_folder(folder, record):
        found.add(Path(GGUF_FILE))
    elif has_digests:
        found.update(path for path in _weight_files(folder) if _is_as_written(folder / path, record["crc32"]))
    else:
        found.update(_model_files(folder))
    if not has_digests:
        found.update(files_named(folder, REPORT_PAGE, SOURCE_CARD, NEWER_SOURCE_CARD))
    return sorted(path for path in found if _is_file_in(folder, path))


def misleading_files(folder: Path) -> list[Path]:
    """The files that an engine or a reader would take for part of any checkpoint that is put beside them."""
    found = files_named(folder, *_BESIDE_WEIGHTS, *sidefiles.WEIGHTS, *sidefiles.ADAPTER, *sidefiles.CONSOLIDATED)
    if not _record(folder):  # snugfit writes none, so beside its checkpoint it is the user's
        found += files_named(folder, "recipe.yaml")
    return found


def file_digests(folder: Path) -> dict[str, str]:
    """For snugfit.json, so that --overwrite can tell the files that snugfit wrote from those added or edited since."""
    files = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    known = (*sidefiles.WEIGHTS, GGUF_FILE, RECORD)
    return {path.as_posix(): file_digest(folder / path) for path in files if not is_named(path, known)}


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_gguf_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _is_gguf_folder(folder: Path, record: dict[str, Any]) -> bool:
    """Whether snugfit wrote a GGUF here. The snugfit.json of a GGUF lists no tensors."""
    return bool(record) and not record["crc32"] and is_gguf_file(folder / GGUF_FILE)


def _is_as_written(weights: Path, checksums: dict[str, int]) -> bool:
    """Whether the weights still have their recorded checksums. A model that is trained further keeps its file names."""
    try:
        tensors = read_header(weights)
        return bool(tensors) and all(tensor.checksum() == checksums.get(name) for name, tensor in tensors.items())
    except (InputError, OSError):
        return False


def _model_files(folder: Path) -> list[Path]:
    """The checkpoint's files, judged by their names, for a folder whose snugfit.json does not list them."""
    beside = [path for path in files_named(folder, CONFIG, *_BESIDE_WEIGHTS) if not is_named(path, _AMBIGUOUS)]
    with suppress(InputError):  # a damaged file hides which code is the model's, so the code stays
        beside += code_files(folder, files_named(folder, *sidefiles.CONFIGS))
    return [*_weight_files(folder), *beside]


def _weight_files(folder: Path) -> list[Path]:
    found = files_named(folder, *sidefiles.WEIGHTS)
    for index in files_named(folder, *sidefiles.INDEXES):
        weight_map = _json_or_empty(folder / index).get("weight_map")
        if isinstance(weight_map, dict):
            shards = {Path(str(shard)) for shard in weight_map.values()}
            found += [path for path in shards if path.suffix in (".safetensors", ".bin") and _is_file_in(folder, path)]
    if found:
        return found
    others = [path for path in files_named(folder, "*.safetensors") if not is_named(path, sidefiles.ADAPTER)]
    return others if len(others) == 1 and _holds_blocks(folder / others[0]) else []


def _holds_blocks(path: Path) -> bool:
    try:
        return any(".0." in name for name in read_header(path))
    except (InputError, OSError):
        return False


def _unedited_files(folder: Path, record: dict[str, Any]) -> list[Path]:
    digests = record.get("files")
    if isinstance(digests, dict):
        present = [name for name in digests if _is_file_in(folder, Path(name)) and (folder / name).is_file()]
        return [Path(name) for name in present if file_digest(folder / name) == digests[name]]
    # A record may have no digests. The card is written just before the report, so a later one was edited.
    card = folder / CARD
    page = folder / REPORT_PAGE
    if card.is_file() and page.is_file() and card.stat().st_mtime_ns <= page.stat().st_mtime_ns:
        return [Path(CARD)] if b"Quantized with snugfit" in card.read_bytes() else []
    return []


def _is_file_in(folder: Path, path: Path) -> bool:
    """A link counts as a file. A file behind a linked folder is not in this folder."""
    if leaves_folder(str(path)) or any((folder / parent).is_symlink() for parent in path.parents[:-1]):
        return False
    return (folder / path).is_file() or (folder / path).is_symlink()


def _record(folder: Path) -> dict[str, Any]:
    record = _json_or_empty(folder / RECORD)
    return record if "version" in record and isinstance(record.get("crc32"), dict) else {}


def _json_or_empty(path: Path) -> dict[str, Any]:
    """Takes a damaged file for an empty one, since people often overwrite a checkpoint because it is damaged."""
    try:
        return read_json(path) if path.is_file() else {}
    except InputError:
        return {}
