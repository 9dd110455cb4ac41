"""From the names in an adapter, which are those of the model that it was trained on, to this model's parameters."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from snugfit.formats.layouts.names import EXPERT_LAYERS, is_vision

if TYPE_CHECKING:
    from snugfit.architectures.meta_model import MetaModel

# What a tensor is to its module, by the end of its name. All others are parameters that were saved whole.
DOWN = "lora_A.weight"
UP = "lora_B.weight"
UP_BIAS = "lora_B.bias"
TABLE_DOWN = "lora_embedding_A"
TABLE_UP = "lora_embedding_B"
MAGNITUDE = "lora_magnitude_vector"
TOKEN_ROWS = "token_adapter.trainable_tokens_delta"
_ROLES = (DOWN, UP, UP_BIAS, TABLE_DOWN, TABLE_UP, MAGNITUDE, TOKEN_ROWS)

_PREFIX = "base_model.model."
_WRAPPERS = ("base_layer", "original_module", "token_adapter", "modules_to_save")  # PEFT's, around a module
_NUMBERED_LAYER = re.compile(r"(?<=\d\.)w[123](?=\.)")
_LANGUAGE_MODEL = re.compile(r"((model|language_model|text_model)\.)*")


class TensorName(NamedTuple):
    path: str  # of the module, or for a saved tensor of the parameter
    role: str | None
    wrappers: tuple[str, ...]  # those that it lay within

    @classmethod
    def parse(cls, name: str) -> "TensorName":
        name = name.removeprefix(_PREFIX).replace(f".{MAGNITUDE}.weight", f".{MAGNITUDE}")
        role = next((role for role in _ROLES if name.endswith(f".{role}")), None)
        parts = (name.removesuffix(f".{role}") if role else name).split(".")
        path = ".".join(part for part in parts if part not in _WRAPPERS)
        return cls(path, role, tuple(part for part in parts if part in _WRAPPERS))


def target_of(base: "MetaModel", name: str) -> str | None:
    """The parameter, or the stack of experts, that has this name's values as they are."""
    name_map = base.name_map
    for candidate in _candidates(base, name):
        target, converter = name_map.target_of(candidate)
        for found in (candidate, None if converter else target):
            if found in base.entries or found in name_map.stacks:
                return found
    return None


def has_ending(name: str, endings: list[str]) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


def _candidates(base: "MetaModel", name: str) -> Iterator[str]:
    name = _NUMBERED_LAYER.sub(lambda match: EXPERT_LAYERS[match[0]], name)
    yield name
    # The language model may have been trained by itself and lie within a vision-language model here, or the reverse.
    prefix = _LANGUAGE_MODEL.match(name)
    if prefix and not is_vision(name):
        yield f"{base.blocks_name.rpartition('.')[0]}.{name[prefix.end() :]}"
        yield name[prefix.end() :]
