"""Where a checkpoint came from, in a form that may be published: with names, and never this machine's paths."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from snugfit.checkpoint.locate import is_hub_name
from snugfit.checkpoint.reader import Checkpoint
from snugfit.checkpoint.reference import base_model_of
from snugfit.checkpoint.sidefiles import gguf_links
from snugfit.compression.given_model import GivenModel
from snugfit.data.given import GivenData
from snugfit.data.records import HUB_NAME
from snugfit.model.loaded.model import LoadedModel

_SNAPSHOT = re.compile(r"models--(?P<owner>[\w.-]+?)--(?P<name>[\w.-]+)/snapshots/(?P<revision>[0-9a-f]{40})")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
_FRONT_MATTER_CHARACTERS = 2**18
_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
# These keywords do not say how the weights are made, or are taken from the model's name.
_NOT_REPEATED = ("push_to_hub", "public", "tokenizer", "processor", "revision", "base_model")


@dataclass(frozen=True)
class ModelName:
    name: str
    is_on_hub: bool
    revision: str | None  # the commit

    @classmethod
    def find(cls, model: str | os.PathLike[str], folder: Path) -> "ModelName":
        """`folder` is where the model was opened. In the hub's cache, it is named after the commit."""
        if is_hub_name(model):
            if links := gguf_links(folder):
                folder = (folder / links[0]).readlink()
            snapshot = _SNAPSHOT.search(folder.as_posix())
            return cls(str(model), is_on_hub=True, revision=snapshot["revision"] if snapshot else None)
        path = Path(model).expanduser()
        if path.is_dir():  # a file in the cache is a link to a checksum
            path = path.resolve()
        snapshot = _SNAPSHOT.fullmatch("/".join(path.parts[-3:]))
        if snapshot:
            return cls(f"{snapshot['owner']}/{snapshot['name']}", is_on_hub=True, revision=snapshot["revision"])
        return cls(path.name, is_on_hub=False, revision=None)


@dataclass(frozen=True)
class Origin(ModelName):
    command: str
    language: str  # of the command: sh or python
    recipe: str | None
    was_loaded: bool  # if so, its weights may no longer be those that its name stands for
    has_adapter: bool
    base: ModelName | None  # that an adapter's folder was merged into
    repository: str | None  # that it is uploaded to

    @classmethod
    def of(cls, model: GivenModel, checkpoint: Checkpoint, options: Mapping[str, Any]) -> "Origin":
        """`options` are the keywords of `compress` that affect its result."""
        repeated = {option: _without_path(option, value) for option, value in options.items()}
        repeated = {option: value for option, value in repeated.items() if option not in _NOT_REPEATED}
        base = None
        if isinstance(model, LoadedModel):
            source = replace(ModelName.find(model.name, Path()), revision=None)
            has_adapter = model.adapter is not None
        else:
            source = ModelName.find(model, checkpoint.source_folders[0])
            has_adapter = checkpoint.adapter is not None
            base = _base_of(checkpoint)
            if base and base_model_of(model):
                repeated = {"base_model": base.name} | repeated
            if source.revision:
                repeated = {"revision": source.revision} | repeated

        was_loaded = isinstance(model, LoadedModel)
        if was_loaded or isinstance(options.get("data"), GivenData):
            language = "python"
            command = _python_call("model" if was_loaded else repr(source.name), repeated)
        else:
            language = "sh"
            command = _command_line(source.name, repeated)
        recipe = None
        if options.get("recipe"):
            recipe = recipe_text(Path(options["recipe"]).expanduser())
        return cls(
            **vars(source),
            command=command,
            language=language,
            recipe=recipe,
            was_loaded=was_loaded,
            has_adapter=has_adapter,
            base=base,
            repository=options.get("push_to_hub"),
        )


def _base_of(checkpoint: Checkpoint) -> ModelName | None:
    """None unless the model is an adapter that lies apart from its base."""
    if not checkpoint.base or not checkpoint.base_name:
        return None
    return ModelName.find(checkpoint.base_name, checkpoint.base.folder)


def recipe_text(path: Path) -> str:
    """Decodes the file in the encoding that YAML detects."""
    content = path.read_bytes()
    encoding = yaml.reader.Reader(content).encoding
    return content.decode(encoding).removeprefix("\ufeff")


def _without_path(option: str, value: Any) -> Any:
    if option in ("data", "recipe") and not isinstance(value, GivenData) and _is_local(os.fspath(value)):
        return Path(value).absolute().name
    return value


def _python_call(model: str, options: Mapping[str, Any]) -> str:
    arguments = [model, repr("OUT")]
    for option, value in options.items():
        arguments.append("data=data" if isinstance(value, GivenData) else f"{option}={value!r}")
    return f"snugfit.compress({', '.join(arguments)})"


def _command_line(model: str, options: Mapping[str, Any]) -> str:
    argv = ["snugfit", "compress", model, "OUT"]
    for option, value in options.items():
        argv += _arguments_for(option, value)
    return shlex.join(argv)


def _arguments_for(option: str, value: Any) -> list[str]:
    """One keyword of `compress`, as the command line gives it."""
    flag = "--for" if option == "engine" else "--" + option.replace("_", "-")
    if isinstance(value, bool):
        return [flag] if value else []
    if option == "copy":
        patterns = [value] if isinstance(value, str) else value
        arguments = []
        for pattern in patterns:
            arguments += [flag, pattern]
        return arguments
    if isinstance(value, list | tuple):
        return [flag, *map(str, value)]
    return [flag, str(value)]


def _is_local(name: str) -> bool:
    """Whether this is a path, and not the name of a data set on the hub."""
    return Path(name.partition(":")[0]).exists() or not HUB_NAME.match(name)


def inherited_metadata(card: Path) -> dict[str, str | list[str]]:
    """The licence and the like, from the YAML that opens a model card."""
    front_matter = _read_front_matter(card)
    metadata = {}
    for key in _INHERITED:
        value = front_matter.get(key)
        is_list_of_text = isinstance(value, list) and all(isinstance(item, str) for item in value)
        if value and (isinstance(value, str) or is_list_of_text):
            metadata[key] = value
    return metadata


def _read_front_matter(card: Path) -> dict[str, Any]:
    """The keys are in lower case. It is empty if the card has none that can be read."""
    with card.open(encoding="utf-8-sig", errors="replace") as file:
        match = _FRONT_MATTER.match(file.read(_FRONT_MATTER_CHARACTERS))
    if not match:
        return {}
    try:
        document = yaml.load(match[1], yaml.BaseLoader)  # it reads every value as text: `no` is Norwegian
    except (yaml.YAMLError, RecursionError):
        return {}
    if not isinstance(document, dict):
        return {}
    return {str(key).lower(): value for key, value in document.items()}
