"""Refuses links that lead out of a model's folder."""

import os
from collections.abc import Iterable
from pathlib import Path

from snugfit.utils.errors import InputError


def check_inside(folder: Path, files: Iterable[Path]) -> None:
    """A link in a downloaded folder must not pull a private file into a model that may be published."""
    root = folder.resolve()
    for file in files:
        path = folder / file
        target = Path(os.path.realpath(path))  # Path.resolve raises on a loop of links
        if not (target.is_relative_to(root) or _is_in_hub_cache(target)):
            raise InputError(f"{path} is a link to {target}, outside the model's folder. Replace it with a copy.")
        if target != root / file and target.is_relative_to(root) and _is_private(target.relative_to(root)):
            raise InputError(f"{path} is a link to the hidden file {target}. Replace it with a copy.")
        if not target.is_file():
            raise InputError(f"{path} is a broken link or not a plain file. Replace it or remove it.")


def _is_in_hub_cache(path: Path) -> bool:
    """The hub cache keeps contents in a `blobs` folder, either inside a model's folder or beside all of them."""
    for parent in path.parents:
        if parent.name != "blobs":
            continue
        if parent.parent.name.startswith("models--") or any(parent.parent.glob("models--*")):
            return True
    return False


def _is_private(path: Path) -> bool:
    return any(part.startswith(".") for part in path.parts) and not path.is_relative_to(".git/annex")
