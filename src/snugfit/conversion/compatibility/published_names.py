"""The names that models are published under, which engines expect and some quantizers change."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path

from snugfit.conversion.compatibility.architectures import Config
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts.names import with_parts_joined

_TABLE = tomllib.loads(Path(__file__).with_name("published_names.toml").read_text())
_RENAMES = {model_type: rule["patterns"] for rule in _TABLE["renames"] for model_type in rule["model_types"]}


def published(entries: Mapping[str, Entry], config: Config) -> dict[str, Entry]:
    """The entries by their published names, with split layers joined."""
    renamed = {published_name(name, config): entry for name, entry in entries.items()}
    if config.get("model_type") in _TABLE["fused"]["model_types"]:
        return with_parts_joined(renamed, is_fused=lambda name: True)
    return renamed


def published_name(name: str, config: Config) -> str:
    for old, new in _RENAMES.get(str(config.get("model_type")), []):
        name = re.sub(old, new, name)
    return name
