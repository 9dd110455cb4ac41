"""What an unfinished run has done, kept in its work folder: one small file for each finished step."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugfit.checkpoint.durable import write_json_atomically
from snugfit.checkpoint.jsonfile import read_json
from snugfit.checkpoint.output import make_empty_dir
from snugfit.compression.calibration.data_parallel import DataParallelGroup
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)

VERSION = 2
JournalEntry = dict[str, Any]

# These are file names in the journals of earlier releases too.
TEXT_STEP = "text"
MIXED_PRECISION_STEP = "widths"
_SETTINGS = "settings"

OUTPUT_HESSIANS_STEP = "output-hessians"


def block_step(number: int) -> str:
    return f"block-{number}"


@dataclass(frozen=True)
class Journal:
    """Only the first rank keeps the files. Every rank calls each method, and gets the first rank's answer."""

    work_dir: Path
    ranks: DataParallelGroup

    @property
    def model_dir(self) -> Path:
        return self.work_dir / "model"

    @property
    def gguf_dir(self) -> Path:
        return self.work_dir / "new"

    @property
    def scratch_dir(self) -> Path:
        """Where this rank keeps its activations."""
        return self.work_dir / f"rank-{self.ranks.rank}"

    @property
    def _entries_dir(self) -> Path:
        return self.work_dir / "journal"

    @property
    def has_progress(self) -> bool:
        return any(map(self.has, (TEXT_STEP, MIXED_PRECISION_STEP, OUTPUT_HESSIANS_STEP, block_step(1))))

    def has(self, name: str) -> bool:
        """Whether the entry is on this rank's disk."""
        return self._path(name).exists()

    def open(self, fingerprint: JournalEntry, overwrite: bool, at_version_1: Callable[[], JournalEntry]) -> None:
        """Resumes a run that has the same fingerprint. Another run's progress is discarded only with `overwrite`.

        `at_version_1` gives the fingerprint as a journal of that version holds it.
        """
        settings = {"version": VERSION} | fingerprint
        settings_by_rank = self.ranks.all_gather_object(settings)
        if len(set(map(repr, settings_by_rank))) > 1:
            raise InputError("The ranks differ in their options, data or source model. Give all the same.")
        self.ranks.run_on_first_rank(lambda: self._open(settings, overwrite, at_version_1))
        self.scratch_dir.mkdir(parents=True, exist_ok=True)

    def read(self, name: str) -> JournalEntry | None:
        return self.ranks.run_on_first_rank(lambda: self._read(name))

    def write(self, name: str, entry: JournalEntry) -> None:
        """Returns once all ranks have come this far and the entry is on disk."""
        self.ranks.all_gather_object(None)
        self.ranks.run_on_first_rank(lambda: self._write(name, entry))

    def read_or_compute(self, name: str, compute: Callable[[], JournalEntry]) -> JournalEntry:
        entry = self.read(name)
        if entry is None:
            entry = compute()
            self.write(name, entry)
        return entry

    def forget_blocks(self) -> None:
        if self.ranks.is_first:
            # block-0 goes first, so that what an interruption leaves is not resumed from.
            for path in sorted(self._entries_dir.glob("block-*")):
                path.unlink()

    def discard(self) -> None:
        if self.ranks.is_first:
            scratch_dirs = list(self.work_dir.glob("rank-*"))
            for folder in [self._entries_dir, self.model_dir, self.gguf_dir, *scratch_dirs]:
                shutil.rmtree(folder, ignore_errors=True)

    def _open(self, settings: JournalEntry, overwrite: bool, at_version_1: Callable[[], JournalEntry]) -> None:
        earlier = self._read(_SETTINGS)
        if earlier == settings:
            return

        comparable = settings
        if earlier and earlier.get("version") == 1:
            comparable = {"version": 1} | at_version_1()
        if earlier == comparable:
            self._write(_SETTINGS, settings)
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
        make_empty_dir(self._entries_dir)
        self._write(_SETTINGS, settings)

    def _read(self, name: str) -> JournalEntry | None:
        if not self.has(name):
            return None
        try:
            return read_json(self._path(name))
        except InputError as error:
            log.warning("%s That step is done again.", error)
            return None

    def _write(self, name: str, entry: JournalEntry) -> None:
        write_json_atomically(self._path(name), entry)

    def _path(self, name: str) -> Path:
        return self._entries_dir / f"{name}.json"
