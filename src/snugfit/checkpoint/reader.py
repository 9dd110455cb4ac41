"""A checkpoint opened from its headers. Tensor data is read on demand."""

import os
from collections.abc import Iterator
from copy import copy
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from snugfit.checkpoint import llava, modelopt, ties
from snugfit.checkpoint.adapters.adapter import Adapter, note_once, weights_among
from snugfit.checkpoint.adapters.config import ADAPTER_CONFIG
from snugfit.checkpoint.adapters.side_files import assembled_folder, is_assembled
from snugfit.checkpoint.header import StoredTensor, read_header
from snugfit.checkpoint.jsonfile import read_json
from snugfit.checkpoint.locate import locate
from snugfit.checkpoint.pickled import read_pickle
from snugfit.checkpoint.reference import base_model_of
from snugfit.checkpoint.sidefiles import gguf_links, is_gguf_folder
from snugfit.utils.errors import InputError

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE_SHARD = "model.safetensors"
# In order of preference. With none of these, a folder's only weights file is taken, whatever its name.
STANDARD_WEIGHTS = (SINGLE_SHARD, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_OTHER_WEIGHTS = ("*.safetensors.index.json", "*.safetensors", "*.pt", "*.bin")
_ADAPTER_WEIGHTS = ("adapter_model.*", "non_lora_trainables.bin")
_NOT_WEIGHTS = ("training_args.bin", "optimizer.pt", "scheduler.pt", *_ADAPTER_WEIGHTS, llava.PROJECTOR_FILE)
_NAMED_WEIGHTS = "transformers_weights"  # a key of the config, which overrides the order above


class Checkpoint:
    """Presents `config` and `tensors` as transformers expects them, which hides unusual layouts from other code."""

    is_described = False  # true if only the config was opened, so that no tensor can be read

    def __init__(self, model: str | os.PathLike[str], *, separate_vision_encoder: bool = True) -> None:
        self.folder, self.files = self._open(model)
        self.base_name: str | None = None  # by which an adapter's base was opened, if that lies elsewhere
        adapter = self._open_base_if_adapter(base_model_of(model))
        self.is_gguf = is_gguf_folder(self.folder)
        if CONFIG not in self.files:
            raise InputError(f"{self.folder} has no {CONFIG} and no GGUF file, so it is not a checkpoint.")
        self.stored_config = read_json(self.folder / CONFIG)
        self.config = self.stored_config
        self.tensors: dict[str, StoredTensor] = {}
        self.weight_files: list[str] = []
        self._add_chosen_weights()
        if described := modelopt.modelopt_config(self.config, self.folder, self.files):
            self.tensors = modelopt.renamed(self.tensors, described)
        self.vision_encoder_folder: Path | None = None  # set only for the original LLaVA layout
        self.omits_vision_encoder = False  # true if it is stored elsewhere, and was not asked for
        if llava.is_original(self.config):
            self._translate_llava(separate_vision_encoder)
        self._resolve_tied_embeddings()

        # With an adapter, `config` and `tensors` are still the base's. A MetaModel then merges it into them.
        self.adapter: Adapter | None = None
        self.base: Checkpoint | None = None
        if adapter:
            self._add_adapter(adapter)

    @property
    def source_folders(self) -> list[Path]:
        """Those that hold the model's weights, and so must never be written to."""
        return [self.adapter.folder, self.base.folder] if self.adapter and self.base else [self.folder]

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
        """The model's local folder, and the names of the files in it."""
        folder = locate(model)
        return folder, {path.name for path in folder.iterdir() if path.is_file()}

    def _read_tensors(self, file: str) -> dict[str, StoredTensor]:
        path = self.folder / file
        if not path.is_file():
            raise InputError(f"{path} is missing, though the index lists it. Download it again.")
        return read_header(path) if file.endswith(".safetensors") else read_pickle(path)

    def _open_base_if_adapter(self, given_base: str | None) -> Adapter | None:
        """Leaves the base's folder open. As in transformers, an adapter that lies beside weights applies to them."""
        if not self._holds_adapter():
            if given_base:
                note_once(f"--base-model is not needed for {self.folder}, which is no adapter.")
            return None
        adapter = Adapter(self.folder)
        if self._holds_model() and not given_base:
            note_once(f"{self.folder} has an adapter beside its weights. It is applied to them.")
            return adapter
        base = given_base or adapter.stated_base()
        if not (given_base or is_assembled(adapter.folder)):
            note_once(f"The adapter's base is {base}. --base-model gives another.")
        self.base_name = base
        self.folder, self.files = self._open(base)
        if self._holds_adapter() and not (self._holds_model() and self._is_folder_of(adapter)):
            raise InputError(f"The base {base} has an adapter itself. Merge that first, with `snugfit convert`.")
        return adapter

    def _is_folder_of(self, adapter: Adapter) -> bool:
        return self.folder.samefile(adapter.folder)

    def _holds_model(self) -> bool:
        return CONFIG in self.files and bool(self._candidates())

    def _holds_adapter(self) -> bool:
        """An adapter's config alone changes nothing. Its weights, or the model's, may be yet to be downloaded."""
        if ADAPTER_CONFIG not in self.files:
            return False
        return bool(weights_among(self.files)) or CONFIG not in self.files or is_assembled(self.folder)

    def _add_adapter(self, adapter: Adapter) -> None:
        self.base = copy(self)
        self.base.tensors = dict(self.tensors)
        self.adapter = adapter
        if self.weight_files and adapter.weights_file:
            self.weight_files = [*self.weight_files, adapter.weights_file, ADAPTER_CONFIG]
        if not self._is_folder_of(adapter):
            self.folder = assembled_folder(adapter, self.folder)

    def _candidates(self) -> list[str]:
        """The weight files, or indexes, of the most preferred kind that the folder has."""
        files = sorted(file for file in self.files if not any(fnmatch(file, other) for other in _NOT_WEIGHTS))
        for pattern in (*STANDARD_WEIGHTS, *_OTHER_WEIGHTS):
            found = [file for file in files if fnmatch(file, pattern)]
            if found:
                return found
        return []

    def _choose_weights(self) -> str:
        """The one weight file or index to read."""
        named = self.config.get(_NAMED_WEIGHTS)
        if named:
            if not isinstance(named, str) or named not in self.files:
                raise InputError(f"{self.folder / CONFIG}: {_NAMED_WEIGHTS} is {named!r}, which is no file beside it.")
            # A checkpoint that is made from this one has the standard file names, so it must not inherit the key.
            self.config = {key: value for key, value in self.config.items() if key != _NAMED_WEIGHTS}
            return named
        candidates = self._candidates()
        if not candidates:
            message = f"{self.folder} has no weights: no .safetensors, .bin or .pt file."
            if llava.PROJECTOR_FILE in self.files:
                message += " A LLaVA projector needs its base model's weights beside it."
            raise InputError(message)
        if len(candidates) > 1:
            raise InputError(
                f"{self.folder} has no index, and several files of weights: {', '.join(candidates[:4])}. "
                "Download the index, or keep one file."
            )
        return candidates[0]

    def _add_chosen_weights(self) -> None:
        if self.is_gguf:
            from snugfit.checkpoint.gguf.folder import tensors_in  # the gguf library is slow to import

            self.tensors = tensors_in(self.folder)
            self.weight_files = gguf_links(self.folder)
            return
        file = self._choose_weights()
        if file.endswith(".json"):
            weight_map = self._read_index(self.folder / file)
            shards = sorted(set(weight_map.values()))
        else:
            weight_map = {}
            shards = [file]
        self.weight_files += [file, *shards]
        for shard in shards:
            for name, tensor in self._read_tensors(shard).items():
                if name in self.tensors:
                    raise InputError(f"{name} is stored twice, in {self.tensors[name].path} and in {tensor.path}.")
                self.tensors[name] = tensor
        for name, shard in weight_map.items():
            if name not in self.tensors:
                raise InputError(f"{self.folder / file} puts {name} in {shard}, which does not hold it.")

    def _read_index(self, path: Path) -> dict[str, str]:
        weight_map = read_json(path).get("weight_map")
        if not isinstance(weight_map, dict):
            weight_map = {}
        if not weight_map or not all(isinstance(shard, str) for shard in weight_map.values()):
            raise InputError(f"{path} has no weight_map from tensor names to file names.")
        for shard in set(weight_map.values()):
            if leaves_folder(shard):
                raise InputError(f"{path} points to {shard}, outside the model's folder.")
        return weight_map

    def _resolve_tied_embeddings(self) -> None:
        """Gives a tied matrix the embedding's name, and unties the config if two different matrices are stored."""
        is_tied = ties.stated_tie(self.config)
        stored = self.tensors
        if is_tied is not False:
            self.tensors = ties.with_embedding(stored)
        self.stores_embedding_as_head = self.tensors is not stored
        if is_tied and self.tensors and not self.is_gguf:
            first_name = next(iter(self.tensors))
            can_read_values = self.peek(first_name, 1) is not None
            if ties.stores_two_matrices(self.tensors, compares_values=can_read_values):
                self.config = ties.untied(self.config)

    def _translate_llava(self, separate_vision_encoder: bool) -> None:
        """With `separate_vision_encoder`, also opens the vision encoder's weights where they are stored elsewhere."""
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
            self.omits_vision_encoder = not llava.has_vision_encoder(self.tensors)
        else:
            separate = Checkpoint(vision_encoder)
            self.vision_encoder_folder = separate.folder
            self.tensors |= llava.vision_encoder_tensors(separate.tensors)
        self.tensors = llava.renamed(self.tensors)
        self.config = llava.transformers_config(self.stored_config, self.vision_encoder_folder / CONFIG, self.folder)


def leaves_folder(path: str) -> bool:
    return PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts
