"""The part of a model that a GGUF holds, and the place of each of its parameters there."""

import logging
from typing import Any, NoReturn

from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.gguf.placement import ARCHITECTURES, Placement, placement_of
from snugfit.conversion.compatibility.plan import Plan, SourceEntries, plan_conversion
from snugfit.conversion.compatibility.targets import FORMATS
from snugfit.formats.layouts.names import CACHE_SCALES
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)

# Language models with M-RoPE: the model type that has the same tensors, and GGUF's architecture.
_WITH_MROPE = {
    "qwen2_vl_text": ("qwen2", "qwen2vl"),
    "qwen2_5_vl_text": ("qwen2", "qwen2vl"),
    "qwen3_vl_text": ("qwen3", "qwen3vl"),
    "qwen3_vl_moe_text": ("qwen3_moe", "qwen3vlmoe"),
}


class LanguageModel:
    """The constructor refuses a model whose type or tensors GGUF has no name for. It reads no weights."""

    def __init__(self, source: MetaModel) -> None:
        self.source = source
        self.config: dict[str, Any] = source.config.to_dict()
        model_type = self.config["model_type"]
        if model_type in _WITH_MROPE:
            self.config["model_type"], self.architecture = _WITH_MROPE[model_type]
        elif model_type in ARCHITECTURES:
            self.architecture = _architecture_of(self.config)
        else:
            self.refuse(f"it is {model_type}, and snugfit writes {', '.join([*ARCHITECTURES, *_WITH_MROPE])}")
        self.decoder_name = source.blocks_name.rpartition(".")[0]
        self.is_tied = source.entries[f"{source.head_name}.weight"] == source.entries[f"{source.embedding_name}.weight"]

        self.placements: dict[str, Placement] = {}  # by parameter
        for parameter in source.entries:
            name = self.name_alone(parameter)
            if name is None or name.endswith(CACHE_SCALES) or (name == "lm_head.weight" and self.is_tied):
                continue
            placement = placement_of(name, self.config)
            if placement is None:
                self.refuse(f"llama.cpp's {self.architecture} has no place for {parameter}")
            self.placements[parameter] = placement

    @property
    def is_whole_model(self) -> bool:
        """False if the model has other parts too, such as a vision encoder."""
        return self.source.config is self.source.model.config

    def name_alone(self, parameter: str) -> str | None:
        """What the language model by itself calls a parameter, or None if it is not one of its own."""
        for prefix, own_prefix in ((self.decoder_name, "model"), (self.source.head_name, "lm_head")):
            if parameter.startswith(f"{prefix}."):
                return own_prefix + parameter.removeprefix(prefix)
        return None

    def plan(self, bits: int | None = None) -> Plan:
        """Keeps each weight's values where a type holds them. `bits` is for those that must be rounded again."""
        entries = {parameter: self.source.entries[parameter] for parameter in self.placements}
        return plan_conversion(self.source.catalog, FORMATS["gguf"], bits, source=SourceEntries(entries, entries))

    def note_what_is_left_out(self) -> None:
        if not self.is_whole_model:
            log.warning("The GGUF holds only the language model. For images it needs an mmproj file from elsewhere.")
        if self.source.unknown:
            log.warning("GGUF has no place for these tensors: %s.", ", ".join(self.source.unknown[:5]))

    def refuse(self, reason: str) -> NoReturn:
        raise InputError(f"GGUF cannot be written for {self.source.checkpoint.folder}: {reason}.")


def _architecture_of(config: dict[str, Any]) -> str:
    architecture = ARCHITECTURES[config["model_type"]]
    if architecture == "granitehybrid" and set(config["layer_types"]) <= {"attention", "full_attention"}:
        return "granitemoe" if config["num_local_experts"] else "granite"
    return architecture
