"""An output folder that appears whole or not at all."""

import fcntl
import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from snugfit.checkpoint.reader import CONFIG
from snugfit.errors import DoesNotFitError, InputError
from snugfit.machine import format_size

GGUF_FILE = "model.gguf"  # inside the output folder, unless the output is itself named .gguf
_SPARE_BYTES = 16 * 2**20  # headers, config and report


def check_output(out: Path, source: Path, overwrite: bool, *inputs: Path, is_file: bool = False) -> None:
    """Refuses an output that would change the source, or take the place of something that is in use."""
    target = out.resolve()
    if target.is_relative_to(source.resolve()):
        raise InputError(f"{out} is the source model's folder or inside it. Choose another output.")
    if target.exists() and not target.is_dir() and not (is_file and out.suffix == ".gguf"):
        raise InputError(f"{out} is a file. The output must be a folder.")
    for path in (source, Path.cwd(), *inputs):
        if path.resolve().is_relative_to(target):
            raise InputError(f"Writing {out} would replace {path}. Name a new folder for the output.")
    if target.is_mount():
        raise InputError(f"{out} is a mount point and cannot be replaced whole. Name a folder inside it.")
    if is_occupied(target) and not overwrite:
        raise InputError(f"{out} exists and is not empty. Pass --overwrite to replace it.")
    if target.is_dir() and not (target / CONFIG).exists() and any(path.is_dir() for path in target.iterdir()):
        raise InputError(
            f"{out} holds other folders and is not a checkpoint, so it is not replaced. Name a new folder."
        )


def is_occupied(out: Path) -> bool:
    return out.is_file() or (out.exists() and any(out.iterdir()))


def set_aside(folder: Path, out: Path, reason: str) -> Path:
    """Keeps a complete checkpoint that may not take the place of `out`."""
    out = out.resolve()
    names = (out.with_name(f"{out.name}.{reason}{number or ''}") for number in itertools.count())
    return folder.rename(next(name for name in names if not name.exists()))


def check_disk(out: Path, size: int) -> None:
    free = shutil.disk_usage(next(parent for parent in out.resolve().parents if parent.exists())).free
    if free < size + _SPARE_BYTES:
        raise DoesNotFitError(
            f"{out} needs {format_size(size + _SPARE_BYTES)} of disk, and {format_size(free)} is free."
        )


@contextmanager
def staged(out: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yields a hidden folder beside `out`, which takes its place if the body succeeds and has not set it aside."""
    out = out.resolve()
    work = out.with_name(f".{out.name}.partial")
    with _locked(work, out):
        new, old = work / "new", work / "old"
        try:
            if old.exists() and not out.exists():  # a run was killed between the two renames below
                old.rename(out)
            for leftover in work.iterdir():
                shutil.rmtree(leftover)
            new.mkdir()
            yield new
            if not new.exists():
                return
            _flush(new)
            if is_occupied(out) and not overwrite:
                raise InputError(
                    f"Files appeared in {out} during the run. The model is in {set_aside(new, out, 'new')}."
                )
            if out.suffix == ".gguf" and not out.is_dir() and (new / GGUF_FILE).exists():
                (new / GGUF_FILE).replace(out)
                return
            if out.exists():
                out.rename(old)
            new.rename(out)
        finally:
            if out.exists() or not old.exists():
                shutil.rmtree(work)


@contextmanager
def _locked(work: Path, out: Path) -> Iterator[None]:
    work.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(work, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another snugfit run is writing {out}.") from None
        yield
    finally:
        os.close(descriptor)


def _flush(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
