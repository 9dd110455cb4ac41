"""Collects the facts about a checkpoint that the rules in engines.toml test."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from snugfit.checkpoint import modelopt
from snugfit.checkpoint.reader import CONFIG, STANDARD_WEIGHTS
from snugfit.config.scheme import Scheme
from snugfit.conversion.compatibility import architectures
from snugfit.conversion.compatibility.architectures import Config
from snugfit.conversion.compatibility.layers import LayerFacts, layer_facts
from snugfit.conversion.compatibility.published_names import published
from snugfit.formats.layouts import Catalog, Entry, auto_round
from snugfit.formats.layouts.compressed_tensors import PACKED
from snugfit.formats.layouts.gptq import label
from snugfit.formats.layouts.names import CACHE_SCALES, fused_set, is_stack_of_experts, is_vision
from snugfit.formats.layouts.roles import is_prediction_layer, role_of

# The keys that vLLM has no default for, by quant_method. Each tuple lists the spellings of one key.
_NEEDED_KEYS: dict[str, list[tuple[str, ...]]] = {
    "gptq": [("bits",), ("group_size",), ("desc_act",), ("sym",)],
    "awq": [("bits", "w_bit"), ("group_size", "q_group_size"), ("zero_point",)],
    "fp8": [("activation_scheme",)],
}


@dataclass(frozen=True)
class Facts:
    model: dict[str, Any]  # what a rule's `when` and `only` test of the whole model
    faults: set[str]  # names of the traits that some engine refuses
    layers: set[LayerFacts]  # one for each kind of quantized layer


def weight_facts(model_type: str, format: str, entries: Mapping[str, Entry]) -> Facts:
    """The facts that follow from the tensors alone, given published names and a complete config as snugfit writes."""
    layers = {layer_facts(name, entry, entry.scheme) for name, entry in entries.items() if entry.scheme}
    # With nothing quantized, no quantization_config is written, and engines see a float model.
    if not layers and format != "gguf" and not any(name.endswith(CACHE_SCALES) for name in entries):
        format = "float"
    faults = {*_fusion_faults(entries), *_storage_faults(entries)}
    return Facts(model={"model_type": model_type, "format": format}, faults=faults, layers=layers)


def planned_facts(config: Config, format: str, entries: Mapping[str, Entry]) -> Facts:
    """The facts of the checkpoint that snugfit would write for a model with this config."""
    loaded = {name: entry for name, entry in entries.items() if not is_prediction_layer(name, config)}
    facts = weight_facts(str(config.get("model_type")), format, loaded)
    text_config = config.get("text_config") or config
    class_names = architectures.class_names(config)
    model = {
        "architecture": class_names[0] if class_names else "none",
        "text_model_type": architectures.model_types(config)[1],
        "rope": _rope_type(text_config),
        "vllm_code": architectures.vllm_code(config),
        "vllm_quantizes_embedding": architectures.vllm_quantizes_embedding(config),
        "transformers_code": architectures.transformers_code(config),
        "transformers_experts": architectures.transformers_experts(config, facts.model["format"]),
    }
    faults = set(facts.faults)
    if config.get("tie_word_embeddings") or text_config.get("tie_word_embeddings"):
        faults.add("tied")
    for pattern in architectures.converted_weights(config):
        if any(re.search(pattern, name) for name, entry in loaded.items() if not entry.scheme):
            faults.add("converted-floats")
    return Facts(model=facts.model | model, faults=faults, layers=facts.layers)


def checkpoint_facts(catalog: Catalog) -> Facts:
    """The facts of a stored checkpoint, which another tool may have written with any config and names."""
    config = catalog.checkpoint.config
    quantization = catalog.config
    entries = published(catalog.entries, config)
    facts = planned_facts(config, catalog.method or catalog.format, entries)
    model = {"zero_convention": "v2" if label(quantization) == "gptq_v2" else "v1"}
    if "quant_method" in quantization:
        model["method"] = str(quantization["quant_method"])
    if catalog.format == "awq":
        model["awq_version"] = str(quantization.get("version"))
    if catalog.method == auto_round.METHOD:
        model["packing_format"] = auto_round.packing_format(quantization)
    if catalog.method == modelopt.METHOD:
        model["quant_algo"] = quantization["quant_algo"]
        model["config_file"] = str(catalog.config_file)
    faults = set(facts.faults)
    faults.update(_quantization_config_faults(catalog))
    faults.update(_checkpoint_faults(catalog))
    faults.update(_name_faults(entries))
    return Facts(model=facts.model | model, faults=faults, layers=facts.layers)


def _rope_type(text_config: Config) -> str:
    rope = text_config.get("rope_parameters") or text_config.get("rope_scaling")
    if not isinstance(rope, dict):
        return "default"
    return rope.get("rope_type") or rope.get("type") or "default"


def _quantization_config_faults(catalog: Catalog) -> Iterator[str]:
    checkpoint = catalog.checkpoint
    config = catalog.config
    is_in_usual_place = catalog.config_file in (CONFIG, modelopt.CONFIG_FILE)
    has_standard_files = is_in_usual_place and checkpoint.weight_files[0] in STANDARD_WEIGHTS
    if catalog.quantized and not (catalog.method and has_standard_files):
        yield "old-config"
    if "compression_config" in checkpoint.config and "quantization_config" not in checkpoint.config:
        yield "compression-config"
    needed_keys = _NEEDED_KEYS.get(str(config.get("quant_method")), [])
    if any(config.keys().isdisjoint(spellings) for spellings in needed_keys):
        yield "missing-keys"
    if config.get("desc_act") and config.get("group_size") != -1:
        yield "shuffled"
    if config.get("desc_act"):
        yield "desc-act"
    if config.get("sym") is False:
        yield "stated-asymmetric"
    if (config.get("sparsity_config") or {}).get("targets"):
        yield "sparse"
    if any(not is_prediction_layer(stem, checkpoint.config) for stem in catalog.unlisted_floats):
        yield "unlisted-floats"
    if catalog.method == "compressed-tensors" and not _group_0_describes_the_layers(catalog):
        yield "no-group-0"


def _checkpoint_faults(catalog: Catalog) -> Iterator[str]:
    checkpoint = catalog.checkpoint
    if checkpoint.vision_encoder_folder:
        yield "original-llava"
    if checkpoint.stored_config.get("tie_word_embeddings") and not checkpoint.config.get("tie_word_embeddings", True):
        yield "false-tie"
    if checkpoint.stores_embedding_as_head:
        yield "embedding-as-head"
    if any(name.endswith("_scale") and tensor.shape == () for name, tensor in checkpoint.tensors.items()):
        yield "scalar-scales"
    zero_points = (f"{entry.stem}.weight_zero_point" for entry in catalog.quantized if entry.layout == PACKED)
    if any(name in checkpoint.tensors and checkpoint.tensors[name].dtype == "I8" for name in zero_points):
        yield "unpacked-zero-points"


def _group_0_describes_the_layers(catalog: Catalog) -> bool:
    """Whether any layer has the scheme of group_0. Layers that differ among themselves are a separate fault."""
    group = (catalog.config.get("config_groups") or {}).get("group_0")
    if not isinstance(group, dict) or not group.get("format"):
        return False
    weights = group.get("weights") or {}
    bits = weights.get("num_bits")
    group_size = weights.get("group_size")
    schemes = (entry.scheme for entry in catalog.quantized if entry.scheme)
    return any(scheme.bits == bits and scheme.group_size == group_size for scheme in schemes)


def _name_faults(entries: Mapping[str, Entry]) -> Iterator[str]:
    """Compares each entry's stored name with its published name, which is its key in `entries`."""
    for name, entry in entries.items():
        if entry.parts:
            yield "split"
        # Engines take both of LLaVA's prefix styles, but not these.
        if any(level in name and level not in entry.name for level in ("vision_model.", "block_sparse_moe.")):
            yield "renamed"
        if name.endswith(".w1.weight") and not entry.name.endswith(".w1.weight"):
            yield "expert-names"


def _storage_faults(entries: Mapping[str, Entry]) -> Iterator[str]:
    if not any(role_of(name) == "head" for name in entries):
        yield "tied"
    if len({entry.scheme.group_size for entry in entries.values() if entry.scheme}) > 1:
        yield "mixed-groups"
    for name, entry in entries.items():
        if is_stack_of_experts(entry):
            yield "stacked-experts"
        elif role_of(name) == "expert" and name.endswith(".weight") and len(entry.shape) == 2:
            yield "separate-experts" if entry.scheme else "separate-float-experts"
        if entry.scheme and entry.scheme.shuffled:
            yield "shuffled"
        if entry.scheme and entry.scheme.sparse:
            yield "sparse"


def _fusion_faults(entries: Mapping[str, Entry]) -> Iterator[str]:
    """Finds layers that engines fuse into one tensor, such as q, k and v, but that are stored in different schemes."""
    schemes_by_fused_layer: dict[str, set[object]] = defaultdict(set)
    expert_schemes_by_block: dict[str, set[object]] = defaultdict(set)
    for name, entry in entries.items():
        if is_vision(name) or not name.endswith(".weight") or len(entry.shape) != 2:
            continue
        stem = name.removesuffix(".weight")
        if role_of(name) == "expert":
            block = name.partition(".experts.")[0]
            expert_schemes_by_block[block].add(_fusion_key(entry.scheme))
        elif fused_set(stem) != stem:
            schemes_by_fused_layer[fused_set(stem)].add(_fusion_key(entry.scheme))
    for fused, schemes in (schemes_by_fused_layer | expert_schemes_by_block).items():
        if len(schemes) > 1:
            yield "mixed-attention" if fused.endswith(".qkv") else "mixed-mlp"
    all_expert_schemes = set().union(*expert_schemes_by_block.values())
    if len(all_expert_schemes) > 1:
        yield "mixed-experts"


def _fusion_key(scheme: Scheme | None) -> object:
    """The parts of a scheme on which fused layers must agree."""
    if scheme is None:
        return None
    return scheme.kind, scheme.bits, scheme.group_size, scheme.block_rows, scheme.activations
