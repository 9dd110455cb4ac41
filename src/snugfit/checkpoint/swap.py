"""Replaces the checkpoint in a folder that may hold the user's files too. Those never leave the folder.

The renames are listed in the work folder before the first is made, so that a swap that was stopped can be undone.
"""

import filecmp
import itertools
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

_SWAP = "swap"  # in the work folder
_RENAMES = "renames.json"
_DISPLACED = "replaced"  # in the output


def swap_checkpoint(new: Path, out: Path, work: Path) -> None:
    """`new` lies in `work`, which lies beside `out`."""
    files = sorted(path.relative_to(new) for path in new.rglob("*") if path.is_file())
    outgoing = checkpoint_files(out)
    identical = {path for path in files if path not in outgoing and _is_already_there(new, out, path)}
    incoming = [path for path in files if path not in identical]
    displaced = sorted(_in_the_way(out, files) - {*outgoing, *identical})
    aside = unused_name(out / _DISPLACED, taken=[out / path.parts[0] for path in incoming])
    leaving = {path: work / _SWAP / "old" / path for path in outgoing}
    leaving |= {path: aside / path for path in displaced}
    # What makes the folder loadable goes first and comes last, so that no mix of two models is ever loaded.
    renames = [
        *((out / path, leaving[path]) for path in sorted(leaving, key=_opens_a_model, reverse=True)),
        *((new / path, out / path) for path in sorted(incoming, key=_opens_a_model)),
    ]
    _rename_all(renames, work)
    for path in outgoing:
        _remove_empty_parents(out.parent, out.name / path)
    if displaced:
        log.warning("Moved to %s, out of the new model's way: %s.", aside, listed(displaced))
    if kept := names_outside(out, {*files, Path(aside.name)}):
        log.warning("Kept in %s, and no part of the new model: %s.", out, listed(kept))
    others = [name for name in kept if name.endswith(".safetensors") and "/" not in name]
    if others and Path(SINGLE_SHARD) in files and Path(INDEX) not in files:
        log.warning("vLLM would load %s as part of the model. Move it out of %s before serving.", others[0], out)


def is_swapping(work: Path) -> bool:
    return (work / _SWAP / _RENAMES).is_file()


def undo_swap(work: Path) -> None:
    """Brings back the old checkpoint if a swap was stopped. It may itself be stopped and repeated."""
    if is_swapping(work):
        for origin, target, stamp in reversed(read_json(work / _SWAP / _RENAMES)["renames"]):
            moved = work.parent / target
            if os.path.lexists(moved) and _stamp(moved) == stamp and not os.path.lexists(work.parent / origin):
                _rename(moved, work.parent / origin)
            _remove_empty_parents(work.parent, Path(target))
        (work / _SWAP / _RENAMES).unlink()
    shutil.rmtree(work / _SWAP, ignore_errors=True)


def unused_name(path: Path, taken: Iterable[Path] = ()) -> Path:
    reserved = set(taken)
    names = (path.with_name(f"{path.name}{number or ''}") for number in itertools.count())
    return next(name for name in names if not os.path.lexists(name) and name not in reserved)


def _rename_all(renames: list[tuple[Path, Path]], work: Path) -> None:
    root = work.parent
    rows = [[str(path.relative_to(root)), str(target.relative_to(root)), _stamp(path)] for path, target in renames]
    (work / _SWAP).mkdir()
    try:
        write_json_atomically(work / _SWAP / _RENAMES, {"renames": rows})
        for path, target in renames:
            _rename(path, target)
        sync({target.parent for _, target in renames})
        (work / _SWAP / _RENAMES).unlink()
        sync([work / _SWAP])
    finally:
        undo_swap(work)


def _rename(path: Path, target: Path) -> None:
    if os.path.lexists(target):
        raise FileExistsError(f"{target} appeared while the model was being put in its place.")
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)


def _in_the_way(out: Path, files: list[Path]) -> set[Path]:
    """What has a new file's name, or would change how the new model loads."""
    wanted = [*files, *misleading_files(out)] if Path(CONFIG) in files else files
    return set(filter(None, (_obstacle(out, path) for path in wanted)))


def _obstacle(out: Path, path: Path) -> Path | None:
    """What is at this path, or a file or link where one of its folders must be."""
    for parent in reversed(path.parents[:-1]):
        if (out / parent).is_symlink() or (out / parent).is_file():
            return parent
    return path if os.path.lexists(out / path) else None


def _is_already_there(new: Path, out: Path, path: Path) -> bool:
    return _obstacle(out, path) == path and (out / path).is_file() and filecmp.cmp(new / path, out / path, False)


def _opens_a_model(path: Path) -> bool:
    return str(path) in (CONFIG, GGUF_FILE)


def _stamp(path: Path) -> list[int]:
    """A rename keeps it, and an edit does not."""
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _remove_empty_parents(root: Path, path: Path) -> None:
    """All but the first, which is the output or the work folder."""
    for parent in path.parents[:-2]:
        with suppress(OSError):
            (root / parent).rmdir()
