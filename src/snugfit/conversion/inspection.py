"""`snugfit.inspect`: what a checkpoint is and which engines load it, from its headers."""

import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from math import prod
from pathlib import Path
from typing import Any

from snugfit.checkpoint.record import recorded_failure
from snugfit.checkpoint.remote import open_headers
from snugfit.conversion.compatibility.facts import Facts, checkpoint_facts
from snugfit.conversion.compatibility.plan import plan_for_engine
from snugfit.conversion.compatibility.rules import ENGINES, broken_rules, conditions
from snugfit.formats.layouts import Catalog, Entry
from snugfit.formats.layouts.names import is_vision, published
from snugfit.formats.layouts.roles import is_prediction_layer
from snugfit.formats.layouts.twins import expert_of, without_twin_experts
from snugfit.utils.errors import InputError

_REASONS_SHOWN = 5


@dataclass(frozen=True)
class Inspection:
    architecture: str
    model_type: str
    format: str
    schemes: dict[str, int]  # each, with its number of layers
    parameters: int
    bits_per_weight: float  # of the quantized layers, scales included; of all, if none is quantized
    bytes: int
    problems: list[str]
    warnings: list[str]
    engines: dict[str, dict[str, Any]]  # ok, reason, fix and version

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def inspect(model: str | os.PathLike[str]) -> Inspection:
    """For a Hugging Face name, only configs and headers are fetched."""
    checkpoint = open_headers(model)
    sample, twins = without_twin_experts(checkpoint)
    catalog, config = Catalog(sample), checkpoint.stored_config

    def count(entry: Entry) -> int:
        return 1 + twins[expert_of(entry.name)]

    parameters = catalog.parameters
    counted = catalog.quantized or parameters
    size = sum(checkpoint.tensors[name].nbytes * count(entry) for entry in counted for name in entry.tensors)
    problems = [*catalog.problems, *_contradictions(catalog, twins)]
    facts = checkpoint_facts(catalog)
    return Inspection(
        architecture=str((config.get("architectures") or [config.get("model_type")])[0]),
        model_type=str(config.get("model_type")),
        format=catalog.format,
        schemes=dict(Counter(name for entry in catalog.quantized for name in [str(entry.scheme)] * count(entry))),
        parameters=sum(prod(entry.shape) * count(entry) for entry in parameters),
        bits_per_weight=8 * size / max(1, sum(prod(entry.shape) * count(entry) for entry in counted)),
        bytes=checkpoint.nbytes,
        problems=[*problems, *_failure(checkpoint.folder)],  # a model that failed may still load
        warnings=catalog.warnings,
        engines={engine: _verdict(engine, catalog, facts, problems, str(model)) for engine in ENGINES},
    )


def _verdict(engine: str, catalog: Catalog, facts: Facts, problems: list[str], model: str) -> dict[str, Any]:
    reasons = [*problems[:1], *(rule["reason"] for rule in broken_rules(engine, facts))]
    verdict = {"ok": not reasons, "reason": " ".join(reasons), "fix": None, "version": ENGINES[engine]["version"]}
    if not reasons:
        return verdict | {"reason": ", ".join(["It loads", *conditions(engine, facts)]) + "."}
    if problems != catalog.problems:
        return verdict
    try:
        lossy = plan_for_engine(catalog, engine).looks_lossy
    except InputError:
        return verdict
    fix = f"snugfit convert {shlex.quote(model)} OUT --for {engine}"
    return verdict | {"fix": f"{fix} --allow-lossy" if lossy else fix}


def _failure(folder: Path) -> list[str]:
    try:
        reasons = recorded_failure(folder)
    except InputError as error:  # the headers can be described all the same
        return [str(error)]
    if not reasons:
        return []
    shown = reasons[:_REASONS_SHOWN]
    if len(reasons) > len(shown):
        shown.append(f"Its record lists {len(reasons) - len(shown)} more.")
    return [f"The model failed its verification: {' '.join(shown)}"]


def _contradictions(catalog: Catalog, twins: Counter[str]) -> Iterator[str]:
    """The commonest ones. `verify` checks every tensor against the model's own definition."""
    config = catalog.checkpoint.config
    text = config.get("text_config") or config
    entries = {
        name: entry
        for name, entry in published(catalog.entries, str(config.get("model_type"))).items()
        if not is_vision(name) and not is_prediction_layer(name, config)
    }
    sizes = {
        "embed_tokens.weight": ("vocab_size", "hidden_size"),
        "lm_head.weight": ("vocab_size", "hidden_size"),
        "mlp.down_proj.weight": ("hidden_size", "intermediate_size"),
        "mlp.up_proj.weight": ("intermediate_size", "hidden_size"),
    }
    for ending, keys in sizes.items():
        for name, entry in entries.items():
            if (
                name.endswith(ending)
                and entry.shape[-1] != 1
                and any(text.get(key, size) != size for key, size in zip(keys, entry.shape, strict=False))
            ):
                yield f"{entry.name} is {list(entry.shape)}, which contradicts {' and '.join(keys)} in config.json."
                break
    blocks: dict[int, Counter[str]] = defaultdict(Counter)
    for name, entry in entries.items():
        if (match := re.fullmatch(r"(.*layers\.)(\d+)\.(.*\.weight)", name)) and not catalog.is_padding_bias(entry):
            blocks[int(match[2])][re.sub(r"experts\.\d+", "experts.*", match[3])] += 1 + twins[expert_of(entry.name)]
    if blocks and isinstance(count := text.get("num_hidden_layers"), int) and count > len(blocks):
        yield f"config.json says num_hidden_layers is {count}, but {len(blocks)} are stored."
    # Blocks may differ in kind, so only one that is another's less some weights counts.
    for index, names in blocks.items():
        if fuller := next((other for other in blocks.values() if names < other), None):
            yield f"Block {index} lacks {min(fuller - names)}, which other blocks have."
