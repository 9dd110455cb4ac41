"""Writes that outlast a power cut."""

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
    draft = path.with_name("draft.json")
    write_json(draft, value)
    sync([draft])
    draft.rename(path)
    sync([path.parent])
