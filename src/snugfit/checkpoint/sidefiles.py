"""Everything in a checkpoint's folder that is neither its weights nor its config."""

import logging
import shutil
from collections.abc import Collection, Iterator
from fnmatch import fnmatch
from pathlib import Path

from snugfit.errors import InputError

log = logging.getLogger(__name__)

# The same weights in other formats. They would undo the saving, and some engines would load them in place of ours.
WEIGHT_COPIES = [
    "pytorch_model*.bin*",
    "consolidated*",
    "tf_model*.h5*",
    "flax_model*.msgpack*",
    "*.gguf",
    "onnx/*",
    "original/*.pth",
    "original/*.safetensors*",
]
_TOOL_FOLDERS = {".git", ".cache"}


def find_side_files(folder: Path, own_files: Collection[str]) -> list[Path]:
    """Paths relative to the folder, less `own_files` and other copies of the weights."""
    files = [path for path in _walk(folder, folder) if path.as_posix() not in own_files]
    copies = {path for path in files if any(fnmatch(path.as_posix(), pattern) for pattern in WEIGHT_COPIES)}
    if copies:
        log.warning("Leaving out other copies of the weights: %s.", ", ".join(sorted(map(str, copies))))
    files = [path for path in files if path not in copies]
    for path in files:
        _check_inside(folder / path, folder)
    return files


def copy_side_files(folder: Path, files: list[Path], target: Path) -> None:
    for path in files:
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / path, target / path)


def _walk(directory: Path, folder: Path) -> Iterator[Path]:
    for path in sorted(directory.iterdir()):
        if path.name in _TOOL_FOLDERS:
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _walk(path, folder)
        else:
            yield path.relative_to(folder)


def _check_inside(path: Path, folder: Path) -> None:
    """A link in a downloaded folder must not pull a private file into a model that may be published."""
    target = path.resolve()
    # The hub cache keeps contents in a folder of blobs: inside a model's folder, or shared and beside it.
    in_hub_cache = any(
        parent.name == "blobs" and (parent.parent.name.startswith("models--") or any(parent.parent.glob("models--*")))
        for parent in target.parents
    )
    if not (target.is_relative_to(folder.resolve()) or in_hub_cache):
        raise InputError(f"{path} is a link to {target}, outside the model's folder. Replace it with a copy.")
    if not target.is_file():
        raise InputError(f"{path} is a broken link or not a plain file. Replace it or remove it.")
