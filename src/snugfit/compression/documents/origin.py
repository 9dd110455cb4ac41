"""Where a checkpoint came from, in a form that may be published: with names, and never this machine's paths."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from snugfit.checkpoint.locate import is_hub_name
from snugfit.data.records import HUB_NAME

_SNAPSHOT = re.compile(r"models--(?P<owner>[\w.-]+?)--(?P<name>[\w.-]+)/snapshots/(?P<revision>[0-9a-f]{40})$")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
_FRONT_MATTER_CHARACTERS = 2**18
_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")


@dataclass(frozen=True)
class Origin:
    name: str
    is_on_hub: bool
    revision: str | None
    command: str
    recipe: str | None

    @classmethod
    def of(cls, model: str | os.PathLike[str], folder: Path, options: Mapping[str, Any]) -> "Origin":
        """`options` are the keywords of `compress` that affect its result."""
        snapshot = _SNAPSHOT.search(folder.resolve().as_posix())  # in the hub's cache
        if is_hub_name(model):
            name = str(model)
        elif snapshot:
            name = f"{snapshot['owner']}/{snapshot['name']}"
        else:
            name = folder.resolve().name

        argv = ["snugfit", "compress", name, "OUT"]
        for option, value in options.items():
            argv += _arguments_for(option, value)
        recipe = None
        if options.get("recipe"):
            recipe = recipe_text(Path(options["recipe"]).expanduser())
        return cls(
            name=name,
            is_on_hub="/" in name,
            revision=snapshot["revision"] if snapshot else None,
            command=shlex.join(argv),
            recipe=recipe,
        )


def recipe_text(path: Path) -> str:
    """Decodes the file in the encoding that YAML detects."""
    content = path.read_bytes()
    encoding = yaml.reader.Reader(content).encoding
    return content.decode(encoding).removeprefix("\ufeff")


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
    if option in ("data", "recipe") and _is_local(str(value)):
        return [flag, Path(value).absolute().name]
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
