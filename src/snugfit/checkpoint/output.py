"""An output folder that appears whole or not at all."""

import fcntl
import itertools
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from snugfit.checkpoint.reader import CONFIG
from snugfit.checkpoint.record import RECORD
from snugfit.errors import DoesNotFitError, InputError
from snugfit.machine import free_disk
from snugfit.units import format_size

GGUF_FILE = "model.gguf"  # inside the output folder, unless the output is itself named .gguf
_REPLACED = "old"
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
        finished = ": it holds a model that snugfit finished" * (target / RECORD).exists()
        raise InputError(f"{out} exists and is not empty{finished}. Pass --overwrite to replace it.")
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


def disk_shortage(out: Path, size: int) -> str | None:
    """What an unfinished run has written counts as free."""
    written = sum(path.stat().st_blocks * 512 for path in work_folder(out).rglob("*"))
    free = free_disk(out.resolve().parent) + written
    if free >= size + _SPARE_BYTES:
        return None
    return f"{out} needs {format_size(size + _SPARE_BYTES)} of disk, and {format_size(free)} is free."


def check_disk(out: Path, size: int) -> None:
    if shortage := disk_shortage(out, size):
        raise DoesNotFitError(shortage)


def work_folder(out: Path) -> Path:
    out = out.resolve()
    return out.with_name(f".{out.name}.partial")


@contextmanager
def claimed(out: Path) -> Iterator[Path]:
    """Yields the hidden work folder beside `out`, which no other run can claim. It stays unless it is empty."""
    out, work = out.resolve(), work_folder(out)
    lock = work / "lock"  # over NFS, a lock on the folder itself would hold on one machine only
    work.mkdir(parents=True, exist_ok=True)
    with ExitStack() as afterwards:
        afterwards.callback(_remove_if_empty, work)
        try:
            file = afterwards.enter_context(lock.open("a"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), lock.stat()):  # its last owner removed it just now
                raise BlockingIOError
        except (BlockingIOError, FileNotFoundError):
            raise InputError(f"Another snugfit run is writing {out}.") from None
        afterwards.callback(lock.unlink, missing_ok=True)
        afterwards.callback(_put_back, out)
        _put_back(out)
        yield work


def publish(folder: Path, out: Path, overwrite: bool) -> None:
    """Puts a finished folder in the place of `out`, which the caller has claimed."""
    out = out.resolve()
    sync(path for path in folder.rglob("*") if path.is_file())
    if is_occupied(out) and not overwrite:
        raise InputError(f"Files appeared in {out} during the run. The model is in {set_aside(folder, out, 'new')}.")
    if out.suffix == ".gguf" and not out.is_dir() and (folder / GGUF_FILE).exists():
        (folder / GGUF_FILE).replace(out)
        return
    if out.exists():
        out.rename(work_folder(out) / _REPLACED)
    folder.rename(out)


@contextmanager
def staged(out: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `out` if the body succeeds."""
    with claimed(out) as work:
        folder = emptied(work / "new")
        try:
            yield folder
            publish(folder, out, overwrite)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def sync(paths: Iterable[Path]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _put_back(out: Path) -> None:
    """A run may have been stopped between the two renames of `publish`."""
    replaced = work_folder(out) / _REPLACED
    if replaced.exists() and not out.exists():
        replaced.rename(out)
    shutil.rmtree(replaced, ignore_errors=True)
