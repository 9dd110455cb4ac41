"""A checkpoint opened from its config alone, without downloading or reading its weights."""

import os
from pathlib import Path

from snugfit.checkpoint.locate import locate_without_weights
from snugfit.checkpoint.reader import Checkpoint
from snugfit.checkpoint.sidefiles import gguf_links


class DescribedCheckpoint(Checkpoint):
    is_described = True

    def _open(self, model: str | os.PathLike[str]) -> tuple[Path, set[str]]:
        folder = locate_without_weights(model)
        return folder, {path.name for path in folder.iterdir() if path.is_file()}

    def _add_chosen_weights(self) -> None:
        self.weight_files = self._candidates() + [file for file in self.files if file.endswith(".safetensors")]
        self.weight_files += gguf_links(self.folder)
