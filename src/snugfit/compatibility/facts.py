"""What the engines' rules ask about a checkpoint."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from snugfit.checkpoint.reader import CONFIG, STANDARD_WEIGHTS
from snugfit.layouts import Catalog, Entry, Scheme
from snugfit.layouts.gptq import label
from snugfit.layouts.names import fused_set, is_router, is_vision, published

Facts = dict[str, set[Any]]

_LAST_OF_FUSED = ("v_proj", "up_proj", "w3", "with_mqa")


def weight_facts(model_type: str, format: str, entries: Mapping[str, Entry]) -> Facts:
    """Of a checkpoint that has its published names and a complete config, as ours do."""
    schemes = {entry.scheme for entry in entries.values() if entry.scheme}
    return {
        "model_type": {model_type},
        "format": {format},
        "kind": {scheme.kind for scheme in schemes},
        "bits": {scheme.bits for scheme in schemes},
        "symmetric": {scheme.symmetric for scheme in schemes},
        "grid": {f"{scheme.bits}{'' if scheme.symmetric else 'z'}" for scheme in schemes},
        "group_size": {scheme.group_size or -1 for scheme in schemes},
        "block": {f"{scheme.block_rows}x{scheme.group_size}" for scheme in schemes},
        "zero_convention": {"v1"},
        "faults": set(_layer_faults(entries)),
    }


def checkpoint_facts(catalog: Catalog) -> Facts:
    checkpoint, config = catalog.checkpoint, catalog.config
    model_type = str(checkpoint.config.get("model_type"))
    entries = published(catalog.entries, model_type)
    facts = weight_facts(model_type, catalog.format, entries)
    facts["zero_convention"] = {"v2" if label(config) == "gptq_v2" else "v1"}
    needed = {"gptq": {"bits", "group_size", "desc_act", "sym"}}.get(catalog.format, set())
    groups = config.get("config_groups") or {"group_0": {"format": None}}
    faults = {
        "original-llava": checkpoint.tower_folder,
        "old-config": catalog.quantized
        and (
            catalog.config_file != CONFIG
            or needed - config.keys()
            or checkpoint.weight_files[0] not in STANDARD_WEIGHTS
        ),
        "split": any(entry.parts for entry in entries.values()),
        "renamed": any(_misnamed(name, entry.name) for name, entry in entries.items()),
        "expert-names": any(
            name.endswith(".w1.weight") and not e.name.endswith(".w1.weight") for name, e in entries.items()
        ),
        "shuffled": config.get("desc_act") and config.get("group_size") != -1,
        "sparse": (config.get("sparsity_config") or {}).get("targets"),
        "unlisted-floats": catalog.unlisted_floats,
        "no-group-format": "format" not in groups.get("group_0", {}),
    }
    facts["faults"] |= {fault for fault, found in faults.items() if found}
    return facts


def _misnamed(name: str, stored: str) -> bool:
    """Engines take both of LLaVA's prefix styles, but not these."""
    return any(level in name and level not in stored for level in ("vision_model.", "block_sparse_moe."))


def _is_odd_for_an_expert(scheme: Scheme) -> bool:
    is_in_blocks = scheme.kind == "fp8" and scheme.block_rows not in (1, None)
    return scheme.kind == "nvfp4" or is_in_blocks or bool(scheme.kind == "int" and scheme.activations)


def _layer_faults(entries: Mapping[str, Entry]) -> Iterator[str]:
    siblings, experts = defaultdict(set), defaultdict(set)
    for name, entry in entries.items():
        scheme = entry.scheme
        stem = name.removesuffix(".weight")
        if (fused := fused_set(stem) != stem) and not is_vision(name):
            siblings[fused_set(stem)].add(scheme and (scheme.kind, scheme.bits, scheme.group_size))
        if ".experts." in name:
            experts[name.partition(".experts.")[0]].add(scheme and (scheme.kind, scheme.bits, scheme.group_size))
            if all(".experts." in tensor for tensor in entry.tensors):
                yield "separate-experts" if scheme else "separate-float-experts"
        if scheme is None:
            continue
        rows, columns = entry.shape
        partial_rows = scheme.block_rows and rows % scheme.block_rows
        ragged = scheme.group_size and columns % scheme.group_size and columns > 1
        faults = {
            "shuffled": scheme.shuffled,
            "sparse": scheme.sparse,
            "ragged": ragged and scheme.kind == "int",
            "partial-block": partial_rows or (ragged and scheme.kind == "fp8"),
            "partial-fused-block": partial_rows and fused and not entry.stem.endswith(_LAST_OF_FUSED),
            "quantized-router": is_router(name),
            "quantized-embedding": name.endswith("embed_tokens.weight"),
            "quantized-experts": ".experts." in name,
            "odd-experts": ".experts." in name and _is_odd_for_an_expert(scheme),
        }
        yield from (fault for fault, found in faults.items() if found)
    if any(len(schemes) > 1 for schemes in [*siblings.values(), *experts.values()]):
        yield "mixed-siblings"
    if len(set().union(*experts.values())) > 1:
        yield "mixed-experts"
