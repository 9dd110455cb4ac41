"""What is needed to recognize an unfinished run whose journal is at version 1."""

from collections.abc import Iterator
from pathlib import Path

from snugfit.checkpoint.reader import CONFIG, INDEX, Checkpoint
from snugfit.checkpoint.record import CARD, RECORD, REPORT_PAGE
from snugfit.checkpoint.sidefiles import is_named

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
