"""What is needed to recognize and finish an unfinished run whose journal is at version 1."""

from collections.abc import Iterator
from pathlib import Path

from snugfit.checkpoint.jsonfile import read_json
from snugfit.checkpoint.output import work_dir_of
from snugfit.checkpoint.reader import CONFIG, INDEX, Checkpoint
from snugfit.checkpoint.record import CARD, RECORD, REPORT_PAGE
from snugfit.checkpoint.sidefiles import is_named
from snugfit.utils.errors import InputError

REPACKED_STEP = "repacked"  # marks such a run once its journal is at a later version

# These lists are part of that version's format, so they do not follow today's.
_SKIPPED_FOLDERS = (".git", ".cache")
_SKIPPED_FILES = (CONFIG, INDEX, RECORD, "quantize_config.json", "quant_config.json")
_SKIPPED_PATTERNS = (
    "pytorch_model*.bin*",
    "consolidated*",
    "tf_model*.h5*",
    "flax_model*.msgpack*",
    "*.gguf",
    "onnx/*",
    "original/*.pth",
    "original/*.safetensors*",
)


def has_repacked_gguf_run(out: Path) -> bool:
    """Whether an unfinished run makes its GGUF by way of compressed-tensors, as those of that version do."""
    entries_dir = work_dir_of(out) / "journal"
    if (entries_dir / f"{REPACKED_STEP}.json").exists():
        return True
    try:
        settings = read_json(entries_dir / "settings.json")
    except (InputError, OSError):
        return False
    return settings.get("version") == 1 and "gguf" in settings.get("the format", ())


def side_files_at_version_1(source: Checkpoint) -> list[Path]:
    """The files in that version's digest of the source, in its order: nearly all of the folder."""
    skipped = {*_SKIPPED_FILES, *source.weight_files}
    if (source.folder / REPORT_PAGE).exists():
        skipped |= {CARD, REPORT_PAGE}
    files = (path.relative_to(source.folder) for path in _files_under(source.folder))
    return [path for path in files if path.as_posix() not in skipped and not is_named(path, _SKIPPED_PATTERNS)]


def _files_under(directory: Path) -> Iterator[Path]:
    for path in sorted(directory.iterdir()):
        if path.name in _SKIPPED_FOLDERS:
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _files_under(path)
        elif path.is_file():
            yield path
