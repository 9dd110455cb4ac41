"""Resolves MODEL to a local folder. It is a folder, a GGUF file or a Hugging Face name, perhaps with `:TYPE`."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path

from snugfit.checkpoint.downloads import fetch_configs, fetch_small_files, fetch_weights
from snugfit.checkpoint.gguf.files import GgufFiles, choose_files, has_gguf_model, is_gguf
from snugfit.checkpoint.hub import Repository
from snugfit.checkpoint.reference import reference, revision_of
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_HOST = re.compile(r"^(https://)?(hf|huggingface)\.co/")  # as Ollama and llama.cpp take a name
_CONFIGS = {"config.json", "adapter_config.json"}
_LEGAL_NAME = re.compile(r"[^/]*(licen[cs]e|notice|policy)[^/]*(?<!\.gguf)", re.IGNORECASE)
_OTHER_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.*")


def is_hub_name(model: str | os.PathLike[str]) -> bool:
    if not isinstance(model, str):
        return False
    name, _ = _with_choice_apart(model)
    return bool(_HUB_NAME.fullmatch(name)) and not Path(name).exists() and not is_gguf(name)


def references(
    models: Sequence[str | os.PathLike[str]], revision: str | None, base_model: str | os.PathLike[str] | None
) -> list[str | os.PathLike[str]]:
    """Of several models, a revision is for those on the hub."""
    if revision and not any(map(is_hub_name, models)):
        raise InputError("--revision is for a Hugging Face name, and these models are all on this machine.")
    return [reference(model, revision if is_hub_name(model) else None, base_model) for model in models]


def open_repository(model: str | os.PathLike[str]) -> Repository:
    name, _ = _with_choice_apart(model)
    return Repository.open(name, revision_of(model))


def locate(model: str | os.PathLike[str], weights: bool = True) -> Path:
    """Without `weights`, only the configs are downloaded."""
    if not is_hub_name(model):
        return _locate_here(model)
    repository = open_repository(model)
    if names_gguf(model, repository.files):
        return _gguf_on_hub(model, repository, weights)
    _require_config(repository)
    if weights:
        fetch_small_files(repository)
        fetch_weights(repository)
    else:
        fetch_configs(repository)
    return repository.folder


def locate_without_weights(model: str | os.PathLike[str]) -> Path:
    """As `locate`, but downloads only the configs, the tokenizer and the other small files."""
    if not is_hub_name(model):
        return locate(model)
    repository = open_repository(model)
    if names_gguf(model, repository.files):
        return _gguf_on_hub(model, repository, weights=False)
    _require_config(repository)
    fetch_small_files(repository)
    return repository.folder


def names_gguf(model: str | os.PathLike[str], files: list[str]) -> bool:
    """A place that has both kinds of weights is opened as GGUF only if a type is named."""
    _, choice = _with_choice_apart(model)
    if choice:
        return True
    has_other_weights = any(fnmatch(file, pattern) for file in files for pattern in _OTHER_WEIGHTS)
    return has_gguf_model(files) and not (has_other_weights and _CONFIGS.intersection(files))


def _require_config(repository: Repository) -> None:
    if not _CONFIGS.intersection(repository.files):
        cause = repository.failure or "It has no config.json and no GGUF file, so it is not a checkpoint."
        raise InputError(f"{repository.name} cannot be opened. {cause}")


def _with_choice_apart(model: str | os.PathLike[str]) -> tuple[str, str | None]:
    name = os.fspath(model)
    if isinstance(model, str):
        name = _HUB_HOST.sub("", name)
    place, colon, choice = name.rpartition(":")
    if not colon or not choice or os.path.lexists(Path(name).expanduser()):
        return name, None
    return place, choice


def _locate_here(model: str | os.PathLike[str]) -> Path:
    name, choice = _with_choice_apart(model)
    path = Path(name).expanduser()
    if not path.exists():
        if is_gguf(name):
            raise InputError(f"{path}: no such file.")
        raise InputError(f"{model}: no such folder, and it is not a Hugging Face name such as owner/model.")
    if revision_of(model):
        raise InputError(f"--revision is for a Hugging Face name, and {path} is on this machine.")
    if path.is_dir():
        files = _files_in(path)
        if not names_gguf(model, files):
            return path
        return _open_gguf(path, choose_files(name, files, choice), is_home=True)
    if is_gguf(name):
        return _open_gguf(path.parent, choose_files(str(path.parent), _files_in(path.parent), path.name))
    with path.open("rb") as file:
        if file.read(4) == b"GGUF":  # Ollama names its files by their checksums
            return _open_gguf(path.parent, GgufFiles((path.name,), projector=None))
    raise InputError(f"{path} is a file. Give the folder that holds config.json, or a .gguf file.")


def _files_in(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir() if path.is_file()]


def _gguf_on_hub(model: str | os.PathLike[str], repository: Repository, weights: bool) -> Path:
    _, choice = _with_choice_apart(model)
    try:
        chosen = choose_files(repository.name, repository.files, choice)
    except InputError as error:
        if repository.failure:
            raise InputError(f"The cache lacks weights of {model}. {repository.failure}") from error
        raise
    if repository.failure and not choice:
        log.warning("Taking %s, which is in the cache.", chosen.parts[0])
    if weights:
        licences = filter(_LEGAL_NAME.fullmatch, repository.files)
        repository.fetch(filter(None, [*chosen.parts, chosen.projector, *licences]))
    return _open_gguf(repository.folder, chosen, is_home=weights, read_range=repository.read_range)


def _open_gguf(
    folder: Path, chosen: GgufFiles, is_home: bool = False, read_range: Callable[[str, int, int], bytes] | None = None
) -> Path:
    """`is_home` if the folder itself was named. A file that has not been downloaded is read by `read_range`."""
    # These import the gguf library, which takes as long as all of `inspect`.
    from snugfit.checkpoint.gguf.folder import gguf_folder
    from snugfit.checkpoint.gguf.header import GgufFile

    def opened(name: str) -> GgufFile:
        if read_range and not (folder / name).is_file():
            return GgufFile(folder / name, partial(read_range, name))
        return GgufFile.local(folder / name)

    if chosen.unmatched_projectors:
        _note_unmatched(folder / chosen.parts[0], chosen.unmatched_projectors[0])
    projector = opened(chosen.projector) if chosen.projector else None
    return gguf_folder([opened(name) for name in chosen.parts], projector, folder if is_home else None)


@cache  # a command opens its model several times
def _note_unmatched(model: Path, projector: str) -> None:
    log.warning("%s is not used, as it is not named after %s. If it is that model's, rename it.", projector, model.name)
