"""Streams a Hugging Face data set, from the hub or from a local folder."""

import logging
from pathlib import Path
from typing import Any

from snugfit.data.arrow import as_saved, columns_to_read
from snugfit.data.source import Rows
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)

MAX_ROWS = 20_000


def read_data_set(name: str, config: str, split: str, column: str | None) -> Rows:
    try:
        yield from rows_of(_open_split(name, config, split), name, column)
    except InputError:
        raise
    except Exception as error:  # `datasets` passes on the errors of every network and file library below it.
        cause = " ".join(str(error).split()) or type(error).__name__
        raise InputError(
            f"{name}: cannot read this data set ({cause:.400}). "
            "Check the path or the name[:config[:split]], and for the hub your connection and login."
        ) from error


def rows_of(stream: Any, name: str, column: str | None) -> Rows:
    """The first rows of an IterableDataset, with only the columns that a record may be made from."""
    names = list(stream.features or ())
    if names:
        columns = columns_to_read(stream.features.arrow_schema, column)
        stream = stream.select_columns(columns or names)
    for number, row in enumerate(stream, 1):
        if number > MAX_ROWS:
            log.warning("%s: reading only the first %s rows.", name, f"{MAX_ROWS:,}")
            return
        yield f"row {number}", as_saved(row, names)


def _open_split(name: str, config: str, split: str) -> Any:
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{name}: this is not a file, and folders and data set names need an extra. "
            "Give a file, or install snugfit with its `datasets` extra."
        ) from None
    if any(Path(name, marker).is_file() for marker in ("dataset_dict.json", "state.json")):
        loaded = datasets.load_from_disk(name)
    else:
        loaded = datasets.load_dataset(name, config or None, streaming=True)
    splits = loaded if isinstance(loaded, dict) else {str(loaded.split or "train"): loaded}
    chosen = [split] if split else default_splits(list(splits))
    if len(chosen) != 1 or chosen[0] not in splits:
        raise InputError(f"{name}: its splits are {', '.join(splits)}. Name one of them as {name}:{config}:SPLIT.")
    if not split:
        log.warning("%s: reading the split %r.", name, chosen[0])
    rows = splits[chosen[0]]
    if isinstance(rows, datasets.Dataset):
        rows = rows.to_iterable_dataset()
    if rows.features:
        rows = rows.decode(False)  # leave images undecoded, since most records will not be drawn
    return rows


def default_splits(names: list[str]) -> list[str]:
    if "train" in names:
        return ["train"]
    return [name for name in names if name.startswith("train")] or names
