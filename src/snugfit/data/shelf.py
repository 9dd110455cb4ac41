"""Values kept on disk in the order of their keys, so that memory does not grow with their number."""

import pickle
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from snugfit.utils.errors import DoesNotFitError


class Shelf:
    """Pickled values in a SQLite table, ordered by section and then by position."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("CREATE TABLE shelf (section, position, value, PRIMARY KEY (section, position))")

    def put(self, section: int | bytes, position: int, value: Any) -> None:
        self._database.execute("INSERT INTO shelf VALUES (?, ?, ?)", (section, position, pickle.dumps(value)))

    def remove(self, section: int | bytes, position: int) -> None:
        self._database.execute("DELETE FROM shelf WHERE section = ? AND position = ?", (section, position))

    def section(self, section: int | bytes) -> Iterator[Any]:
        rows = self._database.execute("SELECT value FROM shelf WHERE section = ? ORDER BY position", (section,))
        return (pickle.loads(value) for (value,) in rows)

    def __iter__(self) -> Iterator[Any]:
        rows = self._database.execute("SELECT value FROM shelf ORDER BY section, position")
        return (pickle.loads(value) for (value,) in rows)


@contextmanager
def temporary_shelf() -> Iterator[Shelf]:
    # With no name, SQLite makes a private file once its cache of 2 MB is full, and no crash leaves that behind.
    with closing(sqlite3.connect("", check_same_thread=False)) as database:
        try:
            yield Shelf(database)
        except sqlite3.OperationalError as error:
            raise DoesNotFitError(
                f"The data cannot be kept in a temporary file: {error}. Set TMPDIR to a folder with free space."
            ) from error
