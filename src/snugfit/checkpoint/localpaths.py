"""Trainers leave paths of their machine in a model's JSON files. A published model should have none."""

import json
import os
import re
from pathlib import Path
from typing import Any

from snugfit.checkpoint import llava
from snugfit.checkpoint.jsonfile import read_json
from snugfit.checkpoint.reader import leaves_folder
from snugfit.checkpoint.sidefiles import CONFIGS, files_named

_SOURCE_KEYS = ("_name_or_path", "name_or_path")
_PATH_KEY = re.compile(r"(^|_)(file|path|dir|folder|adapter|checkpoint|name)$")
_LOCAL_PATH = re.compile(r"(~|\.{1,2}|[A-Za-z]:)?[/\\].")


def remove_local_paths(folder: Path) -> None:
    """Rewrites the folder's configs without local paths. A file that has none keeps its bytes."""
    for name in files_named(folder, *CONFIGS):
        stored = read_json(folder / name)
        cleaned = without_local_paths(stored, folder)
        if llava.is_original(stored) and "_name_or_path" in stored:  # the name chooses its conversation template
            cleaned["_name_or_path"] = Path(str(stored["_name_or_path"])).name
        if cleaned != stored:
            (folder / name).write_text(json.dumps(cleaned, indent=2) + "\n")


def without_local_paths(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    cleaned = {}
    for key, value in config.items():
        if isinstance(value, dict):
            cleaned[key] = without_local_paths(value, folder)
        elif not _is_local_path(key, value, folder):
            cleaned[key] = value
    return cleaned


def _is_local_path(key: str, value: Any, folder: Path) -> bool:
    if not value or not isinstance(value, str):
        return False
    if key in _SOURCE_KEYS:
        return True
    if not (_PATH_KEY.search(str(key)) and _LOCAL_PATH.match(value)):
        return False
    # A relative path to a file in the folder stays, because the model's code may open it.
    return leaves_folder(value) or not os.path.lexists(folder / value)
