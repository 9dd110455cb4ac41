"""From MODEL, a folder or a Hugging Face name, to a folder."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from snugfit.errors import InputError

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_NOT_NEEDED = ["pytorch_model*.bin*", "consolidated*", "*.h5*", "*.msgpack*", "*.gguf", "onnx/*", "original/*", "runs/*"]
WEIGHT_FILES = ["*.safetensors", "*.bin", "*.pt", "*.pth"]
_CONFIGS = ["*config.json", "*.index.json"]


def is_hub_name(model: str | os.PathLike[str]) -> bool:
    return isinstance(model, str) and bool(_HUB_NAME.fullmatch(model)) and not Path(model).exists()


def locate(model: str | os.PathLike[str], weights: bool = True) -> Path:
    if is_hub_name(model):
        return _download(str(model), weights)
    path = Path(model).expanduser()
    if not path.exists():
        raise InputError(f"{path}: no such folder, and it is not a Hugging Face name such as owner/model.")
    if not path.is_dir():
        raise InputError(f"{path} is a file. Give the folder that holds config.json.")
    return path


def locate_without_weights(model: str | os.PathLike[str]) -> Path:
    """With the tokenizer and the other small files."""
    if not is_hub_name(model):
        return locate(model)
    return _snapshot(str(model), ignore_patterns=[*_NOT_NEEDED, *WEIGHT_FILES])


@contextmanager
def hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{name} is not a folder, and Hugging Face did not provide it: {cause}\n"
            "Check the name. A gated or private model needs `hf auth login`."
        ) from error


def _download(name: str, weights: bool) -> Path:
    if not weights:
        return _snapshot(name, allow_patterns=_CONFIGS)
    folder = _snapshot(name, ignore_patterns=_NOT_NEEDED)
    if not any(folder.glob("*.safetensors")):  # then the pickles are not copies
        return _snapshot(name, allow_patterns="pytorch_model*")
    return folder


def _snapshot(name: str, **patterns: Any) -> Path:
    """As in transformers, config.json comes first and settles the revision. What is no model costs no download."""
    from huggingface_hub import hf_hub_download, snapshot_download

    with hub_errors(name):
        revision = Path(hf_hub_download(name, "config.json")).parent.name
        return Path(snapshot_download(name, revision=revision, **patterns))
