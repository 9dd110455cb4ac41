"""Temporary folders for the files that snugfit makes up for a model, such as its config."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path


def process_folder(name: str, prefix: str = "snugfit-") -> Path:
    """An empty folder of this name, which lasts as long as the process. Its parent's name has the prefix."""
    parent = Path(tempfile.mkdtemp(prefix=prefix))
    atexit.register(_remove, parent, os.getpid())
    folder = parent / name
    folder.mkdir()
    return folder


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a process forked from it
        shutil.rmtree(folder, ignore_errors=True)
