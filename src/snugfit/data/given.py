"""Data that a Python program hands over: a `datasets.Dataset`, or any iterable of texts, chats or records."""

import io
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

from snugfit.data import hub
from snugfit.data.source import Rows
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class GivenData:
    """Unlike what it wraps, it is always true and has a short name, so that it can go wherever a file's name does."""

    items: Iterable[Any]

    def __str__(self) -> str:
        return "data"

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)

    def rows(self, column: str | None) -> Rows:
        datasets = sys.modules.get("datasets")  # a caller who has a data set has imported the library
        items: Any = self.items
        if datasets and isinstance(items, datasets.DatasetDict | datasets.IterableDatasetDict):
            items = items[_default_split(list(items))]
        if datasets and isinstance(items, datasets.Dataset):
            rows = _data_set_rows(items, column)
        elif datasets and isinstance(items, datasets.IterableDataset):
            rows = hub.rows_of(items.with_format(None), str(self), column)
        else:
            rows = _numbered(items)
        for place, value in rows:
            yield place, _plain(value)


Data = str | os.PathLike[str] | GivenData


def as_data(data: str | os.PathLike[str] | Iterable[Any] | None) -> Data | None:
    """Reads nothing."""
    if data is None or isinstance(data, str | os.PathLike):
        return data
    is_iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")  # as torch's Dataset is
    if not is_iterable or isinstance(data, bytes) or type(data) is dict:
        raise InputError(
            f"data has the type {type(data).__name__}. "
            "Give a file, a data set, or an iterable of texts, chats or records."
        )
    return GivenData(data)


def _default_split(names: list[str]) -> str:
    chosen = hub.default_splits(names)
    if len(chosen) != 1:
        raise InputError(f"data has the splits {', '.join(names)}. Pass one of them.")
    log.warning("data: reading the split %r.", chosen[0])
    return chosen[0]


def _data_set_rows(data_set: Any, column: str | None) -> Rows:
    """Each call here makes a new view, and leaves the caller's data set as it is."""
    if len(data_set) > hub.MAX_ROWS:
        # The rows may be sorted by topic or by length, so the first ones would not stand for the rest.
        log.warning("data: reading %s of its rows, evenly spaced.", f"{hub.MAX_ROWS:,}")
        spaced = [index * len(data_set) // hub.MAX_ROWS for index in range(hub.MAX_ROWS)]
        data_set = data_set.select(spaced, keep_in_memory=True)
    if data_set.format["type"] == "custom":  # a transform, whose columns are known only as it runs
        return _numbered(data_set)
    stream = data_set.with_format(None).to_iterable_dataset()
    return hub.rows_of(stream.decode(False), "data", column)


def _numbered(items: Any) -> Rows:
    may_be_endless = not isinstance(items, Sized)
    if hasattr(items, "iterrows"):  # iterating over pandas' DataFrame gives the names of its columns
        items = (row.dropna().to_dict() for _, row in items.iterrows())
    for number, item in enumerate(items, 1):
        yield f"item {number}", item
        if may_be_endless and number == hub.MAX_ROWS:
            log.warning("data: reading only the first %s items.", f"{hub.MAX_ROWS:,}")
            return


def _plain(value: Any) -> Any:
    """A copy, made of what a data file can hold. An image becomes a file's bytes."""
    if isinstance(value, Mapping):
        return {key: os.fspath(item) if isinstance(item, os.PathLike) else _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):  # numpy's and torch's arrays
        return _plain(value.tolist())
    pillow = sys.modules.get("PIL.Image")
    if pillow and isinstance(value, pillow.Image):
        file = io.BytesIO()
        image = value if value.mode in ("RGB", "RGBA", "L", "P") else value.convert("RGB")
        image.save(file, "PNG", compress_level=1)
        return file.getvalue()
    return value
