"""Resolves MODEL, a folder or a Hugging Face name, to a local folder."""

import os
import re
from pathlib import Path

from snugfit.checkpoint.downloads import fetch_configs, fetch_small_files, fetch_weights
from snugfit.checkpoint.hub import Repository
from snugfit.utils.errors import InputError

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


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
    """As `locate`, but downloads only the configs, the tokenizer and the other small files."""
    if not is_hub_name(model):
        return locate(model)
    repository = Repository.open(str(model))
    fetch_small_files(repository)
    return repository.folder


def _download(name: str, weights: bool) -> Path:
    repository = Repository.open(name)
    if weights:
        fetch_small_files(repository)
        fetch_weights(repository)
    else:
        fetch_configs(repository)
    return repository.folder
