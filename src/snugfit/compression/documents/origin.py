"""Where a checkpoint came from, as one may publish it: with names, and never this machine's paths."""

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

_SNAPSHOT = re.compile(r"models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})$")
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
        """`options` are the keywords of `compress` that shape its result."""
        cached = _SNAPSHOT.search(folder.resolve().as_posix())
        name = str(model) if is_hub_name(model) else f"{cached[1]}/{cached[2]}" if cached else folder.resolve().name
        words = [word for option, value in options.items() for word in _words(option, value)]
        recipe = recipe_text(Path(options["recipe"]).expanduser()) if options.get("recipe") else None
        command = shlex.join(["snugfit", "compress", name, "OUT", *words])
        return cls(name, "/" in name, cached[3] if cached else None, command, recipe)


def recipe_text(path: Path) -> str:
    """In the encoding that YAML took it for."""
    saved = path.read_bytes()
    return saved.decode(yaml.reader.Reader(saved).encoding).removeprefix("\ufeff")


def _words(option: str, value: Any) -> list[str]:
    flag = "--for" if option == "engine" else "--" + option.replace("_", "-")
    if isinstance(value, bool):
        return [flag] if value else []
    if option == "copy":
        patterns = [value] if isinstance(value, str) else value
        return [word for pattern in patterns for word in (flag, pattern)]
    if option in ("data", "recipe") and (Path(str(value).partition(":")[0]).exists() or not HUB_NAME.match(str(value))):
        return [flag, Path(value).absolute().name]
    return [flag, *map(str, value if isinstance(value, list | tuple) else [value])]


def inherited_metadata(card: Path) -> dict[str, str | list[str]]:
    """The licence and the like, from the YAML that opens a model card."""
    with card.open(encoding="utf-8-sig", errors="replace") as file:
        found = _FRONT_MATTER.match(file.read(_FRONT_MATTER_CHARACTERS))
    try:
        stated = yaml.load(found[1], yaml.BaseLoader) if found else None  # all as text: `no` is Norwegian
    except (yaml.YAMLError, RecursionError):
        return {}
    stated = {str(key).lower(): value for key, value in stated.items()} if isinstance(stated, dict) else {}
    values = ((key, stated[key]) for key in _INHERITED if stated.get(key))
    return {
        key: value for key, value in values if not isinstance(value, dict) and all(isinstance(v, str) for v in value)
    }
