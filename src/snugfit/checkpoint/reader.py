"""A checkpoint opened from its headers. Tensor data is read on demand."""

import os
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from snugfit.checkpoint import llava, ties
from snugfit.checkpoint.header import StoredTensor, read_header
from snugfit.checkpoint.jsonfile import read_json
from snugfit.checkpoint.locate import locate
from snugfit.checkpoint.pickled import read_pickle
from snugfit.utils.errors import InputError

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE_SHARD = "model.safetensors"
# In order of preference. With none of these, a folder's only weights file is taken, whatever its name.
STANDARD_WEIGHTS = (SINGLE_SHARD, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_OTHER_WEIGHTS = ("*.safetensors.index.json", "*.safetensors", "*.pt", "*.bin")
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = "adapter_model.*"
_NOT_WEIGHTS = ("training_args.bin", "optimizer.pt", "scheduler.pt", _ADAPTER_WEIGHTS, llava.PROJECTOR_FILE)
_NAMED_WEIGHTS = "transformers_weights"  # a key of the config, which overrides the order above


class Checkpoint:
    """`config` and `tensors` are as transformers would take them, so that nothing else need know of odd layouts."""

    is_described = False  # by its config alone, so that its tensors cannot be read

    def __init__(self, model: str | os.PathLike[str], *, separate_vision_encoder: bool = True) -> None:
        self.folder, self.files = self._open(model)
        self._check_is_a_model()
        self.config = self.stored_config = read_json(self.folder / CONFIG)
        self.tensors: dict[str, StoredTensor] = {}
        self.weight_files: list[str] = []
        self._add_chosen_weights()
        self.vision_encoder_folder: Path | None = None  # of the original LLaVA layout
        if llava.is_original(self.config):
            self._present_llava(separate_vision_encoder)
        self._settle_tie()

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def pieces(self, name: str) -> Iterator[memoryview]:
        return self.tensors[name].pieces()

    def peek(self, name: str, size: int) -> bytes | None:
        """A tensor's first bytes, or None where only the headers are at hand."""
        buffer = bytearray(min(size, self.tensors[name].nbytes))
        self.tensors[name].read_into(memoryview(buffer), 0)
        return bytes(buffer)

    def _open(self, model: str | os.PathLike[str]) -> tuple[Path, set[str]]:
        folder = locate(model)
        return folder, {path.name for path in folder.iterdir() if path.is_file()}

    def _read_tensors(self, file: str) -> dict[str, StoredTensor]:
        if not (self.folder / file).is_file():
            raise InputError(f"{self.folder / file} is missing, though the index lists it. Download it again.")
        return read_header(self.folder / file) if file.endswith(".safetensors") else read_pickle(self.folder / file)

    def _check_is_a_model(self) -> None:
        weights = [file for file in self._candidates() if file != "non_lora_trainables.bin"]
        if _ADAPTER_CONFIG in self.files and not weights:
            base = read_json(self.folder / _ADAPTER_CONFIG).get("base_model_name_or_path")
            raise InputError(
                f"{self.folder} is an adapter for {base}, not a whole model. Merge it into that base first."
            )
        adapters = sorted(file for file in self.files if fnmatch(file, _ADAPTER_WEIGHTS))
        if _ADAPTER_CONFIG in self.files and adapters:
            raise InputError(
                f"{self.folder} has an adapter beside its weights, {adapters[0]}, which transformers would apply and "
                f"snugfit does not. Merge it into the weights. If that is done already, remove {_ADAPTER_CONFIG}."
            )
        if CONFIG not in self.files:
            gguf = " GGUF files are written, not read." if any(file.endswith(".gguf") for file in self.files) else ""
            raise InputError(f"{self.folder} has no {CONFIG}, so it is not a checkpoint.{gguf}")

    def _candidates(self) -> list[str]:
        files = sorted(file for file in self.files if not any(fnmatch(file, other) for other in _NOT_WEIGHTS))
        for pattern in (*STANDARD_WEIGHTS, *_OTHER_WEIGHTS):
            if found := [file for file in files if fnmatch(file, pattern)]:
                return found
        return []

    def _choose_weights(self) -> str:
        if named := self.config.get(_NAMED_WEIGHTS):
            if not isinstance(named, str) or named not in self.files:
                raise InputError(f"{self.folder / CONFIG}: {_NAMED_WEIGHTS} is {named!r}, which is no file beside it.")
            # What is made from this checkpoint has the usual names.
            self.config = {key: value for key, value in self.config.items() if key != _NAMED_WEIGHTS}
            return named
        match self._candidates():
            case [only]:
                return only
            case []:
                alone = " A LLaVA projector needs its base model's weights beside it." * (
                    llava.PROJECTOR_FILE in self.files
                )
                raise InputError(f"{self.folder} has no weights: no .safetensors, .bin or .pt file.{alone}")
            case several:
                raise InputError(
                    f"{self.folder} has no index, and several files of weights: {', '.join(several[:4])}. "
                    "Download the index, or keep one file."
                )

    def _add_chosen_weights(self) -> None:
        file = self._choose_weights()
        listed = self._read_index(self.folder / file) if file.endswith(".json") else {}
        shards = sorted(set(listed.values())) or [file]
        self.weight_files += [file, *shards]
        for shard in shards:
            for name, tensor in self._read_tensors(shard).items():
                if name in self.tensors:
                    raise InputError(f"{name} is stored twice, in {self.tensors[name].path} and in {tensor.path}.")
                self.tensors[name] = tensor
        for name, shard in listed.items():
            if name not in self.tensors:
                raise InputError(f"{self.folder / file} puts {name} in {shard}, which does not hold it.")

    def _read_index(self, path: Path) -> dict[str, str]:
        listed = read_json(path).get("weight_map")
        if not listed or not isinstance(listed, dict) or not all(isinstance(shard, str) for shard in listed.values()):
            raise InputError(f"{path} has no weight_map from tensor names to file names.")
        for shard in set(listed.values()):
            if leaves_folder(shard):
                raise InputError(f"{path} points to {shard}, outside the model's folder.")
        return listed

    def _settle_tie(self) -> None:
        tie = ties.stated_tie(self.config)
        stored = self.tensors
        if tie is not False:
            self.tensors = ties.with_embedding(stored)
        self.stores_embedding_as_head = self.tensors is not stored
        if tie and self.tensors:
            has_values = self.peek(next(iter(self.tensors)), 1) is not None
            if ties.stores_two_matrices(self.tensors, has_values):
                self.config = ties.untied(self.config)

    def _present_llava(self, separate_vision_encoder: bool) -> None:
        if llava.PROJECTOR_FILE in self.files:
            self.weight_files.append(llava.PROJECTOR_FILE)
            if not llava.has_projector(self.tensors):
                self.tensors |= self._read_tensors(llava.PROJECTOR_FILE)
        name = str(self.config["mm_vision_tower"])
        if leaves_folder(name):
            raise InputError(
                f"{self.folder / CONFIG}: mm_vision_tower is {name}, outside the model's folder. "
                "Give a Hugging Face name there, such as openai/clip-vit-large-patch14-336, or a subfolder."
            )
        vision_encoder = self.folder / name if (self.folder / name).is_dir() else name
        if llava.has_vision_encoder(self.tensors) or not separate_vision_encoder:
            self.vision_encoder_folder = locate(vision_encoder, weights=False)
        else:
            separate = Checkpoint(vision_encoder)
            self.vision_encoder_folder = separate.folder
            self.tensors |= llava.vision_encoder_tensors(separate.tensors)
        self.tensors = llava.renamed(self.tensors)
        self.config = llava.transformers_config(self.stored_config, self.vision_encoder_folder / CONFIG, self.folder)


def leaves_folder(path: str) -> bool:
    return PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts
