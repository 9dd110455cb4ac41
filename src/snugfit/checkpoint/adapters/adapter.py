"""A PEFT folder, and the way from it to its base model."""

import logging
import os
import re
from collections.abc import Collection
from functools import cache, cached_property
from pathlib import Path

from snugfit.checkpoint.adapters.config import ADAPTER_CONFIG, AdapterConfig
from snugfit.checkpoint.header import StoredTensor, read_header
from snugfit.checkpoint.locate import is_hub_name, locate
from snugfit.checkpoint.pickled import read_pickle
from snugfit.checkpoint.reference import ModelReference
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)

ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # in PEFT's order of preference
ADAPTER_TENSOR = "adapter_tensor_"  # with a number, names one among its base's. No layout or converter claims it.
_LLAVA_WEIGHTS = "non_lora_trainables.bin"
_HUB_SNAPSHOT = re.compile(r"models--[^/]+/snapshots/")


class Adapter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = AdapterConfig.read(folder / ADAPTER_CONFIG)

    @classmethod
    def open(cls, model: str | os.PathLike[str]) -> "Adapter":
        folder = locate(model)
        if not (folder / ADAPTER_CONFIG).is_file():
            raise InputError(f"{model} has no {ADAPTER_CONFIG}, so it is not a PEFT adapter.")
        return cls(folder)

    @property
    def weights_file(self) -> str | None:
        return weights_among([name for name in ADAPTER_WEIGHTS if (self.folder / name).is_file()])

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        if (self.folder / _LLAVA_WEIGHTS).exists():
            raise InputError(f"{self.folder} has {_LLAVA_WEIGHTS}, which is not applied. Merge it with LLaVA's script.")
        if not self.weights_file:
            raise InputError(f"{self.folder} has {ADAPTER_CONFIG}, and neither {' nor '.join(ADAPTER_WEIGHTS)}.")
        path = self.folder / self.weights_file
        tensors = read_header(path) if path.suffix == ".safetensors" else read_pickle(path)
        if not tensors:
            raise InputError(f"{path} holds no tensors. The trainer may have saved it before it gathered them.")
        return tensors

    def stated_base(self) -> ModelReference:
        """An adapter from the hub may name only another model there. It must not reach this machine's files."""
        name = self.config.base_model
        statement = f"{self.config.path} gives {name!r:.300} as its base"
        if is_hub_name(name):
            is_beside = not self._is_from_hub and (self.folder / name).exists()
            if not is_beside:
                return ModelReference(name, self.config.base_revision)
        if self._is_from_hub:
            raise InputError(f"{statement}, which is not a Hugging Face name. Give the base with --base-model.")
        # Trainers store the path as they were given it, so it may be relative to the working directory.
        for path in (os.path.expanduser(name), self.folder / name):  # noqa: PTH111, as Path fails on a bad name
            if name and os.path.exists(path):  # noqa: PTH110
                return ModelReference(str(Path(path).absolute()))
        raise InputError(f"{statement}, which is no folder and no Hugging Face name. Give the base with --base-model.")

    @property
    def _is_from_hub(self) -> bool:
        return _HUB_SNAPSHOT.search(self.folder.resolve().as_posix()) is not None


def weights_among(files: Collection[str]) -> str | None:
    return next((name for name in ADAPTER_WEIGHTS if name in files), None)


@cache
def note_once(message: str) -> None:
    """A command opens its model several times."""
    log.warning("%s", message)
