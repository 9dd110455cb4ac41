"""Gives a GGUF the config and tokenizer files of a checkpoint, so that no other code need know of it.

They are written to a temporary folder, which lasts as long as the process, and which has links to the GGUF's files.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from snugfit.checkpoint.copying import copy_files
from snugfit.checkpoint.gguf.classes import class_name
from snugfit.checkpoint.gguf.config import require_known_architecture, text_config
from snugfit.checkpoint.gguf.fused import with_layers_apart
from snugfit.checkpoint.gguf.header import GgufFile
from snugfit.checkpoint.gguf.metadata import PROBLEMS_KEY, SMOOTHED_KEY, Metadata
from snugfit.checkpoint.gguf.tensors import language_tensors
from snugfit.checkpoint.gguf.tokenizer import GgufTokenizer
from snugfit.checkpoint.gguf.vision import vision_model
from snugfit.checkpoint.header import FLOAT_DTYPES, StoredTensor
from snugfit.checkpoint.legal import legal_files
from snugfit.checkpoint.links import check_inside
from snugfit.checkpoint.record import CARD, write_record
from snugfit.checkpoint.sidefiles import GGUF_PROJECTOR, GGUF_WEIGHTS, SMOOTHED, gguf_links
from snugfit.checkpoint.temporary import process_folder
from snugfit.utils.errors import InputError

_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_LICENCE_KEYS = {
    "license": "general.license",
    "license_name": "general.license.name",
    "license_link": "general.license.link",
}

_folders: dict[tuple[Any, ...], Path] = {}
_tensors: dict[Path, dict[str, StoredTensor]] = {}


def gguf_folder(parts: Sequence[GgufFile], projector: GgufFile | None, home: Path | None) -> Path:
    """`home` is the folder that was named as the model, if one was. The licences there are the model's."""
    files = [*parts, projector] if projector else parts
    licences = legal_files(home) if home else []
    identity = (*map(_identity, files), *licences)
    if identity not in _folders:
        model = _Model(parts, projector)
        folder = process_folder(parts[0].path.name)
        model.save(folder)
        if home:
            check_inside(home, licences)
            copy_files(home, licences, folder)
        for index, part in enumerate(parts):
            (folder / GGUF_WEIGHTS.format(index)).symlink_to(part.path.absolute())
        if projector:
            (folder / GGUF_PROJECTOR).symlink_to(projector.path.absolute())
        _tensors[folder] = model.tensors
        _folders[identity] = folder
    return _folders[identity]


def tensors_in(folder: Path) -> dict[str, StoredTensor]:
    if folder not in _tensors:  # another process made it, for its ranks
        files = {name: GgufFile.local((folder / name).readlink()) for name in gguf_links(folder)}
        projector = files.pop(GGUF_PROJECTOR, None)
        _tensors[folder] = _Model(list(files.values()), projector).tensors
    return dict(_tensors[folder])


class _Model:
    def __init__(self, parts: Sequence[GgufFile], projector: GgufFile | None) -> None:
        self.metadata = Metadata(parts)
        self.named_tokens: dict[str, str] = {}
        self.files: dict[str, dict[str, Any]] = {}
        try:
            self._translate(Metadata([projector]) if projector else None)
        except InputError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.metadata.path} has keys or tensors that do not fit together ({error!r})."
            ) from error

    def save(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).write_text(json.dumps(content, indent=2))
        problems = self.metadata.get(PROBLEMS_KEY)
        if problems:
            write_record(folder, checksums={}, report={"passed": False, "problems": problems})
        stated = {name: self.metadata.get(key) for name, key in _LICENCE_KEYS.items()}
        licence = {name: str(value) for name, value in stated.items() if value}
        if licence:
            (folder / CARD).write_text(f"---\n{yaml.safe_dump(licence)}---\n")
        try:
            self.tokenizer.save(folder, self.named_tokens)
        except InputError:
            raise
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise InputError(f"The tokenizer in {self.metadata.path} cannot be built: {error}") from error

    def _translate(self, projector: Metadata | None) -> None:
        self.tokenizer = GgufTokenizer(self.metadata)
        require_known_architecture(self.metadata)
        self.metadata.tensors = with_layers_apart(self.metadata)
        config = text_config(self.metadata)
        self.tensors = language_tensors(self.metadata, config)
        token_ids = {
            "bos_token_id": self.tokenizer.id_of("bos"),
            "eos_token_id": self.tokenizer.id_of("eos"),
            "pad_token_id": None,
        }
        config |= token_ids | {"dtype": self._dtype()}
        is_quantized = any(tensor.dtype not in FLOAT_DTYPES for tensor in self.tensors.values())

        vision = vision_model(projector, self.metadata, config, self.tokenizer.ids) if projector else None
        if vision:
            config = vision.config
            self.tensors = vision.with_language_tensors(self.tensors)
            self.named_tokens = vision.named_tokens
            self.files["preprocessor_config.json"] = vision.image_settings
            self.files["processor_config.json"] = vision.processor_settings
        config["architectures"] = [class_name(config["model_type"])]
        if self.metadata.get(SMOOTHED_KEY):
            config[SMOOTHED] = True
        if is_quantized:
            config["quantization_config"] = {"quant_method": "gguf"}
        self.files["config.json"] = config
        self.files["generation_config.json"] = token_ids | {"eos_token_id": self.tokenizer.end_ids()} | self._sampling()

    def _dtype(self) -> str:
        """A file does not say what its original had. Most in F16 were bfloat16, and some overflow in float16."""
        is_float32 = all(tensor.type.name == "F32" for tensor in self.metadata.tensors.values())
        return "float32" if is_float32 else "bfloat16"

    def _sampling(self) -> dict[str, Any]:
        stated = {name: self.metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING_KEYS.items()}
        settings = {name: value for name, value in stated.items() if value is not None}
        return settings | {"do_sample": True} if settings.get("temperature") else settings


def _identity(file: GgufFile) -> tuple[Any, ...]:
    if file.size is None:
        return (file.path,)
    status = file.path.stat()
    return file.path.absolute(), status.st_ino, status.st_size, status.st_mtime_ns
