"""Builds the output in a work directory and then moves it into place. It replaces nothing but another checkpoint."""

import fcntl
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from snugfit.checkpoint.durable import sync
from snugfit.checkpoint.ownership import GGUF_FILE as GGUF_FILE
from snugfit.checkpoint.ownership import holds_checkpoint, is_gguf_file
from snugfit.checkpoint.record import RECORD
from snugfit.checkpoint.swap import is_swapping, swap_checkpoint, undo_swap, unused_name
from snugfit.utils.errors import DoesNotFitError, InputError
from snugfit.utils.machine import free_disk
from snugfit.utils.units import format_size

log = logging.getLogger(__name__)

_LOCK = "lock"
_FORMER_OUTPUT = "old"
_SPARE_BYTES = 16 * 2**20  # headers, config and report


def check_output(out: Path, source: Path, overwrite: bool, *inputs: Path, is_gguf: bool = False) -> None:
    """Refuses an output that would change the source, or take the place of something that is in use."""
    target = out.resolve()
    if target.is_relative_to(source.resolve()):
        raise InputError(f"{out} is the source model's folder or inside it. Choose another output.")
    is_file = is_gguf and names_a_file(out)
    if target.exists() and not target.is_dir() and not is_file:
        raise InputError(f"{out} is a file. The output must be a folder.")
    linked = [path for path in source.iterdir() if os.path.isfile(path) and path.is_symlink()]  # noqa: PTH113
    for path in (source, Path.cwd(), *inputs, *linked):
        if path.resolve().is_relative_to(target):
            raise InputError(f"Writing {out} would replace {path}. Name a new folder for the output.")
    if target.is_mount():
        raise InputError(f"{out} is a mount point and cannot be replaced whole. Name a folder inside it.")
    if not is_occupied(target):
        return
    if not _is_replaceable(target, is_file) and not is_swapping(work_dir_of(out)):
        cause = "is not a GGUF file" if is_file else "is not empty and holds no checkpoint"
        raise InputError(f"{out} {cause}, and --overwrite replaces nothing else. Name a new output.")
    if not overwrite:
        finished = ": it holds a model that snugfit finished" if (target / RECORD).exists() else ""
        raise InputError(f"{out} exists and is not empty{finished}. Pass --overwrite to replace it.")


def names_a_file(out: Path) -> bool:
    """Whether a GGUF output is a single file rather than a folder."""
    return out.suffix == ".gguf" and not out.is_dir()


def check_copy_target(out: Path, patterns: tuple[str, ...]) -> None:
    if patterns and names_a_file(out):
        raise InputError(f"--copy needs a folder to copy into, and {out} is one GGUF file. Name a folder.")


def is_occupied(out: Path) -> bool:
    if is_swapping(work_dir_of(out)):
        return True
    return any(out.iterdir()) if out.is_dir() else out.exists()


def set_aside(folder: Path, out: Path, reason: str) -> Path:
    """Renames a complete checkpoint that may not replace `out` to `out.REASON`, and returns the new path."""
    out = out.resolve()
    return folder.rename(unused_name(out.with_name(f"{out.name}.{reason}")))


def disk_shortage(out: Path, size: int) -> str | None:
    """A message if the disk has too little space, or None. What an unfinished run has written counts as free."""
    written = sum(path.lstat().st_blocks * 512 for path in work_dir_of(out).rglob("*"))
    free = free_disk(out.resolve().parent) + written
    if free >= size + _SPARE_BYTES:
        return None
    return f"{out} needs {format_size(size + _SPARE_BYTES)} of disk, and {format_size(free)} is free."


def check_disk(out: Path, size: int) -> None:
    shortage = disk_shortage(out, size)
    if shortage:
        raise DoesNotFitError(shortage)


def work_dir_of(out: Path) -> Path:
    out = out.resolve()
    return out.with_name(f".{out.name}.partial")


@contextmanager
def claimed(out: Path) -> Iterator[Path]:
    """Locks the hidden work directory beside `out` and yields it. On exit it is removed only if it is empty."""
    out = out.resolve()
    work_dir = work_dir_of(out)
    if os.path.lexists(work_dir) and not _is_work_dir(work_dir):
        raise InputError(
            f"snugfit builds {out} in {work_dir}, which holds something else. Move that, or name another OUT."
        )
    lock = work_dir / _LOCK  # over NFS, a lock on the folder itself would hold on one machine only
    work_dir.mkdir(parents=True, exist_ok=True)
    with ExitStack() as exit_stack:
        exit_stack.callback(_remove_if_empty, work_dir)
        try:
            file = exit_stack.enter_context(lock.open("a"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), lock.stat()):  # its last owner removed it just now
                raise BlockingIOError
        except (BlockingIOError, FileNotFoundError):
            raise InputError(f"Another snugfit run is writing {out}.") from None
        exit_stack.callback(lock.unlink, missing_ok=True)
        undo_swap(work_dir)
        _restore_former_output(out)
        yield work_dir


def publish(folder: Path, out: Path, overwrite: bool) -> None:
    """Puts a finished folder in the place of `out`, which the caller has claimed."""
    is_file = names_a_file(out) and (folder / GGUF_FILE).exists()
    out = out.resolve()
    sync(path for path in folder.rglob("*") if path.is_file())
    occupied = is_occupied(out)
    if occupied and not (overwrite and _is_replaceable(out, is_file)):
        kept = set_aside(folder, out, "new")
        raise InputError(f"Files appeared in {out} during the run. The model is in {kept}.")
    if is_file:
        (folder / GGUF_FILE).replace(out)
    elif occupied:
        swap_checkpoint(folder, out, work_dir_of(out))
    else:
        folder.rename(out)  # it fails, and deletes nothing, if a file has just appeared there


@contextmanager
def staged(out: Path, overwrite: bool = False, has_failed: bool = False) -> Iterator[Path]:
    """Yields an empty folder, which becomes `out` if the body succeeds. A failed model never replaces another."""
    with claimed(out) as work_dir:
        folder = make_empty_dir(work_dir / "new")
        try:
            yield folder
            if has_failed and is_occupied(out):
                kept = set_aside(folder, out, "failed")
                raise InputError(f"{out} is left as it was. The model that failed is in {kept}.")
            publish(folder, out, overwrite)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def make_empty_dir(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def _is_replaceable(out: Path, is_file: bool) -> bool:
    if is_file:
        return is_gguf_file(out) or (out.is_file() and not out.stat().st_size)
    return out.is_dir() and holds_checkpoint(out)


def _is_work_dir(work_dir: Path) -> bool:
    """Whether snugfit made this folder. A killed run leaves its lock, and any other leaves a journal or nothing."""
    if work_dir.is_symlink() or not work_dir.is_dir():
        return False
    lock = work_dir / _LOCK
    if lock.exists():
        return lock.is_file() and not lock.stat().st_size
    if (work_dir / "journal/settings.json").is_file() or is_swapping(work_dir):
        return True
    return all(path.match("rank-[0-9]*") or path.name == _FORMER_OUTPUT for path in work_dir.iterdir())


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _restore_former_output(out: Path) -> None:
    """A work directory with a journal at version 1 may hold the whole former output, with the user's files."""
    former = work_dir_of(out) / _FORMER_OUTPUT
    if not former.exists():
        return
    if out.exists():
        kept = set_aside(former, out, "old")
        log.warning("What %s held before an interrupted run is in %s.", out, kept)
    else:
        former.rename(out)
