"""What an unfinished run has done, kept in its work folder: one small file for each finished step."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugfit.checkpoint.durable import write_json_atomically
from snugfit.checkpoint.jsonfile import read_json
from snugfit.checkpoint.output import emptied
from snugfit.compression.calibration.data_parallel import DataParallelGroup
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)

VERSION = 2
JournalEntry = dict[str, Any]


@dataclass(frozen=True)
class Journal:
    """Only the first rank keeps one. Every rank calls each method, and gets the first's answer."""

    work_dir: Path
    ranks: DataParallelGroup

    @property
    def model(self) -> Path:
        return self.work_dir / "model"

    @property
    def streams(self) -> Path:
        return self.work_dir / f"rank-{self.ranks.rank}"

    @property
    def has_progress(self) -> bool:
        return any(map(self.has, ("text", "widths", "block-1")))

    def has(self, name: str) -> bool:
        """On this rank's disk."""
        return self._path(name).exists()

    def open(self, settings: JournalEntry, overwrite: bool, at_version_1: Callable[[], JournalEntry]) -> None:
        """Goes on from a run with the same settings. One with others is given up only if that is asked for.

        `at_version_1` gives the same settings as a journal of that version holds them.
        """
        wanted = {"version": VERSION} | settings
        if len(set(map(repr, self.ranks.all_gather_object(wanted)))) > 1:
            raise InputError("The ranks differ in their options, data or source model. Give all the same.")
        self.ranks.from_first(lambda: self._open(wanted, overwrite, at_version_1))
        self.streams.mkdir(parents=True, exist_ok=True)

    def read(self, name: str) -> JournalEntry | None:
        return self.ranks.from_first(lambda: self._read(name))

    def write(self, name: str, step: JournalEntry) -> None:
        """Returns once all ranks have come this far and the step is on disk."""
        self.ranks.all_gather_object(None)
        self.ranks.from_first(lambda: self._write(name, step))

    def remembered(self, name: str, compute: Callable[[], JournalEntry]) -> JournalEntry:
        if (step := self.read(name)) is None:
            self.write(name, step := compute())
        return step

    def forget_blocks(self) -> None:
        if self.ranks.is_first:
            for path in sorted(self._path("").parent.glob("block-*")):  # block-0 first, which the others follow from
                path.unlink()

    def discard(self) -> None:
        if self.ranks.is_first:
            for folder in (self._path("").parent, self.model, self.work_dir / "new", *self.work_dir.glob("rank-*")):
                shutil.rmtree(folder, ignore_errors=True)

    def _open(self, wanted: JournalEntry, overwrite: bool, at_version_1: Callable[[], JournalEntry]) -> None:
        earlier = self._read("settings")
        if earlier == wanted:
            return
        comparable = wanted
        if earlier and earlier.get("version") == 1:
            comparable = {"version": 1} | at_version_1()
        if earlier == comparable:
            self._write("settings", wanted)
            return
        if earlier and self.has_progress:
            changed = ", ".join(key for key in comparable if earlier.get(key) != comparable[key])
            if not overwrite:
                raise InputError(
                    f"An unfinished run in {self.work_dir} differs from this one in: {changed}.\n"
                    "Repeat its command to finish it, or pass --overwrite to start again."
                )
            log.warning("Starting again: the unfinished run differs in: %s.", changed)
        self.discard()
        emptied(self._path("").parent)
        self._write("settings", wanted)

    def _read(self, name: str) -> JournalEntry | None:
        try:
            return read_json(self._path(name)) if self.has(name) else None
        except InputError as error:
            log.warning("%s That step is done again.", error)
            return None

    def _write(self, name: str, step: JournalEntry) -> None:
        write_json_atomically(self._path(name), step)

    def _path(self, name: str) -> Path:
        return self.work_dir / "journal" / f"{name}.json"
