"""--lora-modules: the adapters that one model serves, in vLLM's two forms or as a mapping."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from snugfit.utils.errors import InputError

LoraModules = Mapping[str, str | os.PathLike[str]] | Sequence[str] | str | None

_JSON_KEYS = {"name", "path", "base_model_name"}


def parse_lora_modules(given: LoraModules) -> tuple[tuple[str, str], ...]:
    """Returns each adapter's name and path."""
    if isinstance(given, Mapping):
        pairs = [_checked(name, path, name) for name, path in given.items()]
    else:
        pairs = [_parse(text) for text in ([given] if isinstance(given, str) else given or ())]
    names = [name for name, _ in pairs]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"--lora-modules gives the name {name} twice.")
    return tuple(pairs)


def _parse(text: str) -> tuple[str, str]:
    if not str(text).lstrip().startswith("{"):
        name, _, path = str(text).partition("=")
        return _checked(name, path, text)
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        raise InputError(f"--lora-modules {text}: this is not valid JSON.") from None
    for key in sorted(fields.keys() - _JSON_KEYS):
        if fields[key]:
            raise InputError(f"--lora-modules {text}: {key} is not supported.")
    return _checked(fields.get("name"), fields.get("path"), text)


def _checked(name: object, path: object, given: object) -> tuple[str, str]:
    if isinstance(path, os.PathLike):  # which is never a name on the hub
        path = str(Path(path).expanduser().absolute())
    if not (name and path and isinstance(name, str) and isinstance(path, str)):
        raise InputError(f'--lora-modules {given}: give NAME=PATH, or {{"name": NAME, "path": PATH}}.')
    return name, path
