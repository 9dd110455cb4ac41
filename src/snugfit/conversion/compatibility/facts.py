"""What the engines' rules ask about a checkpoint: facts of the whole model, and facts of each kind of layer."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from snugfit.checkpoint.reader import CONFIG, STANDARD_WEIGHTS
from snugfit.conversion.compatibility import architectures
from snugfit.conversion.compatibility.architectures import Config
from snugfit.conversion.compatibility.layers import LayerFacts, layer_facts
from snugfit.formats.layouts import Catalog, Entry
from snugfit.formats.layouts.compressed_tensors import PACKED
from snugfit.formats.layouts.gptq import label
from snugfit.formats.layouts.names import CACHE_SCALES, fused_set, is_vision, published
from snugfit.formats.layouts.roles import is_prediction_layer, role_of

# vLLM has no default for these keys, by quant_method. Of each tuple, one must be there.
_NEEDED_KEYS: dict[str, list[tuple[str, ...]]] = {
    "gptq": [("bits",), ("group_size",), ("desc_act",), ("sym",)],
    "awq": [("bits", "w_bit"), ("group_size", "q_group_size"), ("zero_point",)],
    "fp8": [("activation_scheme",)],
}


@dataclass(frozen=True)
class Facts:
    model: dict[str, Any]
    faults: set[str]
    layers: set[LayerFacts]  # of those that are quantized


def weight_facts(model_type: str, format: str, entries: Mapping[str, Entry]) -> Facts:
    """What the tensors alone tell, if they have their published names and a complete config, as ours do."""
    layers = {layer_facts(name, entry, entry.scheme) for name, entry in entries.items() if entry.scheme}
    is_described = layers or format == "gguf" or any(name.endswith(CACHE_SCALES) for name in entries)
    model = {"model_type": model_type, "format": format if is_described else "float"}
    return Facts(model, {*_set_faults(entries), *_storage_faults(entries)}, layers)


def planned_facts(config: Config, format: str, entries: Mapping[str, Entry]) -> Facts:
    """Of what snugfit would write for a model with this config."""
    loaded = {name: entry for name, entry in entries.items() if not is_prediction_layer(name, config)}
    facts = weight_facts(str(config.get("model_type")), format, loaded)
    text = config.get("text_config") or config
    rope = text.get("rope_parameters") or text.get("rope_scaling")
    rope = rope if isinstance(rope, dict) else {}
    model = {
        "architecture": next(iter(architectures.class_names(config)), "none"),
        "rope": rope.get("rope_type") or rope.get("type") or "default",
        "vllm_code": architectures.vllm_code(config),
        "vllm_quantizes_embedding": architectures.vllm_quantizes_embedding(config),
        "transformers_code": architectures.transformers_code(config),
        "transformers_reads_separate_experts": architectures.transformers_reads_separate_experts(config),
    }
    tied = {"tied"} if config.get("tie_word_embeddings") or text.get("tie_word_embeddings") else set()
    return Facts(facts.model | model, facts.faults | tied, facts.layers)


def checkpoint_facts(catalog: Catalog) -> Facts:
    config, quantization = catalog.checkpoint.config, catalog.config
    entries = published(catalog.entries, str(config.get("model_type")))
    facts = planned_facts(config, catalog.method or catalog.format, entries)
    model = {"zero_convention": "v2" if label(quantization) == "gptq_v2" else "v1"}
    if "quant_method" in quantization:
        model["method"] = str(quantization["quant_method"])
    if catalog.format == "awq":
        model["awq_version"] = str(quantization.get("version"))
    faults = facts.faults | set(_config_faults(catalog)) | set(_name_faults(entries))
    if any(entry.first_row for entry in entries.values()):  # `published` took them apart
        faults -= {"separate-float-experts"}
        faults |= {"stacked-experts"}
    return Facts(facts.model | model, faults, facts.layers)


def _config_faults(catalog: Catalog) -> Iterator[str]:
    checkpoint, config = catalog.checkpoint, catalog.config
    if checkpoint.vision_encoder_folder:
        yield "original-llava"
    is_found = catalog.config_file == CONFIG and checkpoint.weight_files[0] in STANDARD_WEIGHTS
    if catalog.quantized and not (catalog.method and is_found):
        yield "old-config"
    if "compression_config" in checkpoint.config and "quantization_config" not in checkpoint.config:
        yield "compression-config"
    if not all(config.keys() & keys for keys in _NEEDED_KEYS.get(str(config.get("quant_method")), [])):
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
    """Layers that differ among themselves are another fault, so one that agrees is enough."""
    group = (catalog.config.get("config_groups") or {}).get("group_0")
    if not isinstance(group, dict) or not group.get("format"):
        return False
    weights = group.get("weights") or {}
    stated = weights.get("num_bits"), weights.get("group_size")
    return any((e.scheme.bits, e.scheme.group_size) == stated for e in catalog.quantized if e.scheme)


def _name_faults(entries: Mapping[str, Entry]) -> Iterator[str]:
    """`entries` are by their published names, and each has its stored name."""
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
        if role_of(name) == "expert" and name.endswith(".weight"):
            yield "separate-experts" if entry.scheme else "separate-float-experts"
        if entry.scheme and entry.scheme.shuffled:
            yield "shuffled"
        if entry.scheme and entry.scheme.sparse:
            yield "sparse"


def _set_faults(entries: Mapping[str, Entry]) -> Iterator[str]:
    """Of layers that engines hold in one tensor, and that are stored in several schemes."""
    siblings: dict[str, set[object]] = defaultdict(set)
    experts: dict[str, set[object]] = defaultdict(set)
    for name, entry in entries.items():
        if is_vision(name) or not name.endswith(".weight"):
            continue
        stem = name.removesuffix(".weight")
        scheme = entry.scheme
        grid = scheme and (scheme.kind, scheme.bits, scheme.group_size, scheme.block_rows, scheme.activations)
        if role_of(name) == "expert":
            experts[name.partition(".experts.")[0]].add(grid)
        elif fused_set(stem) != stem:
            siblings[fused_set(stem)].add(grid)
    for fused, grids in (siblings | experts).items():
        if len(grids) > 1:
            yield "mixed-attention" if fused.endswith(".qkv") else "mixed-mlp"
    if len(set().union(*experts.values())) > 1:
        yield "mixed-experts"
