"""Writes that survive a power failure."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from snugfit.checkpoint.jsonfile import write_json


def sync(paths: Iterable[Path]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_json_atomically(path: Path, value: dict[str, Any]) -> None:
    temporary = path.with_name("draft.json")
    write_json(temporary, value)
    sync([temporary])
    temporary.rename(path)
    sync([path.parent])
