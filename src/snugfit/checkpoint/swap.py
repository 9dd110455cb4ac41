"""Replaces the checkpoint in a folder that may hold the user's files too. Those never leave the folder.

The renames are listed in the work directory before the first is made, so that a swap that was stopped can be undone.
"""

import filecmp
import logging
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from snugfit.checkpoint.copying import listed, names_outside
from snugfit.checkpoint.durable import sync, write_json_atomically
from snugfit.checkpoint.jsonfile import read_json
from snugfit.checkpoint.ownership import GGUF_FILE, checkpoint_files, misleading_files
from snugfit.checkpoint.reader import CONFIG, INDEX, SINGLE_SHARD

log = logging.getLogger(__name__)

_SWAP = "swap"  # in the work directory
_RENAMES = "renames.json"
_DISPLACED = "replaced"  # in the output


def swap_checkpoint(new: Path, out: Path, work_dir: Path) -> None:
    """Moves the files of `new` into `out`. `new` lies in `work_dir`, which lies beside `out`."""
    files = sorted(path.relative_to(new) for path in new.rglob("*") if path.is_file())
    outgoing = checkpoint_files(out)
    identical = {path for path in files if path not in outgoing and _is_already_there(new, out, path)}
    incoming = [path for path in files if path not in identical]
    displaced = sorted(_in_the_way(out, files) - {*outgoing, *identical})
    displaced_dir = unused_name(out / _DISPLACED, taken=[out / path.parts[0] for path in incoming])
    leaving = {path: work_dir / _SWAP / "old" / path for path in outgoing}
    leaving |= {path: displaced_dir / path for path in displaced}

    # The file that makes the folder loadable leaves first and arrives last, so no mix of two models is ever loaded.
    renames = []
    for path in sorted(leaving, key=_makes_loadable, reverse=True):
        renames.append((out / path, leaving[path]))
    for path in sorted(incoming, key=_makes_loadable):
        renames.append((new / path, out / path))
    _rename_all(renames, work_dir)

    for path in outgoing:
        _remove_empty_parents(out.parent, out.name / path)
    if displaced:
        log.warning("Moved to %s, out of the new model's way: %s.", displaced_dir, listed(displaced))
    _note_kept_files(out, files, displaced_dir)


def is_swapping(work_dir: Path) -> bool:
    return (work_dir / _SWAP / _RENAMES).is_file()


def undo_swap(work_dir: Path) -> None:
    """Brings back the old checkpoint if a swap was stopped. It may itself be stopped and repeated."""
    if is_swapping(work_dir):
        for origin, target, stamp in reversed(read_json(work_dir / _SWAP / _RENAMES)["renames"]):
            moved = work_dir.parent / target
            if os.path.lexists(moved) and _stamp(moved) == stamp and not os.path.lexists(work_dir.parent / origin):
                _rename(moved, work_dir.parent / origin)
            _remove_empty_parents(work_dir.parent, Path(target))
        (work_dir / _SWAP / _RENAMES).unlink()
    shutil.rmtree(work_dir / _SWAP, ignore_errors=True)


def unused_name(path: Path, taken: Iterable[Path] = ()) -> Path:
    """`path` if it is free, and otherwise `path` with the lowest number appended that makes it so."""
    reserved = set(taken)
    candidate = path
    number = 0
    while os.path.lexists(candidate) or candidate in reserved:
        number += 1
        candidate = path.with_name(f"{path.name}{number}")
    return candidate


def _note_kept_files(out: Path, model_files: list[Path], displaced_dir: Path) -> None:
    kept = names_outside(out, {*model_files, Path(displaced_dir.name)})
    if kept:
        log.warning("Kept in %s, and no part of the new model: %s.", out, listed(kept))
    other_weights = [name for name in kept if name.endswith(".safetensors") and "/" not in name]
    if other_weights and Path(SINGLE_SHARD) in model_files and Path(INDEX) not in model_files:
        log.warning("vLLM would load %s as part of the model. Move it out of %s before serving.", other_weights[0], out)


def _rename_all(renames: list[tuple[Path, Path]], work_dir: Path) -> None:
    root = work_dir.parent
    rows = [[str(path.relative_to(root)), str(target.relative_to(root)), _stamp(path)] for path, target in renames]
    (work_dir / _SWAP).mkdir()
    try:
        write_json_atomically(work_dir / _SWAP / _RENAMES, {"renames": rows})
        for path, target in renames:
            _rename(path, target)
        sync({target.parent for _, target in renames})
        (work_dir / _SWAP / _RENAMES).unlink()
        sync([work_dir / _SWAP])
    finally:
        undo_swap(work_dir)


def _rename(path: Path, target: Path) -> None:
    if os.path.lexists(target):
        raise FileExistsError(f"{target} appeared while the model was being put in its place.")
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)


def _in_the_way(out: Path, files: list[Path]) -> set[Path]:
    """The paths in `out` that have a new file's name, or that would change how the new model loads."""
    must_be_free = list(files)
    if Path(CONFIG) in files:
        must_be_free += misleading_files(out)
    obstacles = [_obstacle(out, path) for path in must_be_free]
    return {obstacle for obstacle in obstacles if obstacle is not None}


def _obstacle(out: Path, path: Path) -> Path | None:
    """What is at this path, or a file or link where one of its folders must be."""
    for parent in reversed(path.parents[:-1]):
        if (out / parent).is_symlink() or (out / parent).is_file():
            return parent
    return path if os.path.lexists(out / path) else None


def _is_already_there(new: Path, out: Path, path: Path) -> bool:
    if _obstacle(out, path) != path or not (out / path).is_file():
        return False
    return filecmp.cmp(new / path, out / path, shallow=False)


def _makes_loadable(path: Path) -> bool:
    return str(path) in (CONFIG, GGUF_FILE)


def _stamp(path: Path) -> list[int]:
    """The file's size and modification time, which a rename keeps and an edit changes."""
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _remove_empty_parents(root: Path, path: Path) -> None:
    """Removes the empty folders above `path`, but not the topmost, which is the output or the work directory."""
    for parent in path.parents[:-2]:
        with suppress(OSError):
            (root / parent).rmdir()
