"""`snugfit.inspect`: what a checkpoint is and which engines load it, from its headers."""

import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from math import prod
from pathlib import Path
from typing import Any

from snugfit.checkpoint.reader import Checkpoint
from snugfit.checkpoint.record import recorded_failure
from snugfit.checkpoint.reference import base_model_of, reference, revision_of
from snugfit.checkpoint.remote import open_headers
from snugfit.checkpoint.sidefiles import gguf_links
from snugfit.conversion.compatibility.facts import Facts, checkpoint_facts
from snugfit.conversion.compatibility.plan import plan_for_engine
from snugfit.conversion.compatibility.published_names import published
from snugfit.conversion.compatibility.rules import ENGINES, broken_rules, conditions, gguf_verdict
from snugfit.formats.layouts import Catalog, Entry
from snugfit.formats.layouts.duplicate_experts import expert_of, without_duplicate_experts
from snugfit.formats.layouts.names import is_vision
from snugfit.formats.layouts.roles import is_prediction_layer
from snugfit.utils.errors import InputError

_REASONS_SHOWN = 5
_ADAPTER_WARNING = "This is a LoRA adapter. The figures and verdicts are its base's. `convert` or `compress` merges it."
# The ends of the names of tensors that are alike, and the config keys that give their shape.
_SHAPE_KEYS = {
    ("embed_tokens.weight", "lm_head.weight"): ("vocab_size", "hidden_size"),
    (".mlp.down_proj.weight",): ("hidden_size", "intermediate_size"),
    (".mlp.up_proj.weight",): ("intermediate_size", "hidden_size"),
}
_REPEATS_BLOCKS = re.compile("loop|cycles|recurrent")  # in a config key of a model that runs its blocks several times
_BLOCK_WEIGHT = re.compile(r".*layers\.(?P<block>\d+)\.(?P<name>.*\.weight)")


@dataclass(frozen=True)
class Inspection:
    architecture: str
    model_type: str
    format: str
    schemes: dict[str, int]  # the number of layers in each
    parameters: int
    bits_per_weight: float  # of the quantized layers, scales included; of all, if none is quantized
    bytes: int
    problems: list[str]
    warnings: list[str]
    engines: dict[str, dict[str, Any]]  # ok, reason, fix and version

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def inspect(
    model: str | os.PathLike[str], *, revision: str | None = None, base_model: str | os.PathLike[str] | None = None
) -> Inspection:
    """Describes a checkpoint. For a Hugging Face name, only configs and headers are fetched."""
    model = reference(model, revision, base_model)
    checkpoint = open_headers(model)
    # One expert stands for all of a block's experts that are stored alike, and is counted once for each.
    sample, duplicates = without_duplicate_experts(checkpoint)
    catalog = Catalog(sample)

    def copies(entry: Entry) -> int:
        return 1 + duplicates[expert_of(entry.name)]

    schemes: Counter[str] = Counter()
    quantized = []
    for entry in catalog.entries.values():
        if scheme := _scheme_name(checkpoint, entry):
            schemes[scheme] += copies(entry)
            quantized.append(entry)
    parameters = catalog.parameters
    measured_bytes = 0
    measured_weights = 0
    for entry in quantized or parameters:
        measured_bytes += copies(entry) * _stored_bytes(checkpoint, entry.tensors)
        measured_weights += copies(entry) * prod(entry.shape)

    problems = [*catalog.problems, *_contradictions(catalog, duplicates)]
    facts = checkpoint_facts(catalog)
    config = checkpoint.stored_config
    architectures = config.get("architectures") or [config.get("model_type")]
    return Inspection(
        architecture=str(architectures[0]),
        model_type=str(config.get("model_type")),
        format="gguf" if checkpoint.is_gguf else catalog.format,
        schemes=dict(schemes),
        parameters=sum(copies(entry) * prod(entry.shape) for entry in parameters),
        bits_per_weight=8 * measured_bytes / max(1, measured_weights),
        bytes=_stored_bytes(checkpoint, checkpoint.tensors),
        problems=[*problems, *_failure(checkpoint.folder)],  # a model that failed verification may still load
        warnings=[_ADAPTER_WARNING, *catalog.warnings] if checkpoint.adapter else catalog.warnings,
        engines={engine: _verdict(engine, catalog, facts, problems, model) for engine in ENGINES},
    )


def _scheme_name(checkpoint: Checkpoint, entry: Entry) -> str | None:
    """Some of GGUF's types are given as floats, and are counted as they are stored."""
    if entry.scheme:
        return str(entry.scheme)
    dequantized = checkpoint.tensors[entry.tensors[0]].dequantized
    return dequantized.type_name if dequantized else None


def _stored_bytes(checkpoint: Checkpoint, names: Iterable[str]) -> int:
    tensors = (checkpoint.tensors[name] for name in names)
    return sum((tensor.dequantized or tensor).nbytes for tensor in tensors)


def _verdict(
    engine: str, catalog: Catalog, facts: Facts, problems: list[str], model: str | os.PathLike[str]
) -> dict[str, Any]:
    """Whether the engine loads the checkpoint, why, and the command that would make it load."""
    if catalog.checkpoint.is_gguf:
        refusals, needs = gguf_verdict(engine, facts, num_files=len(gguf_links(catalog.checkpoint.folder)))
    else:
        refusals = [rule["reason"] for rule in broken_rules(engine, facts)]
        needs = conditions(engine, facts)
    reasons = problems[:1] + refusals
    verdict = {"ok": not reasons, "reason": " ".join(reasons), "fix": None, "version": ENGINES[engine]["version"]}
    if not reasons:
        verdict["reason"] = ", ".join(["It loads", *needs]) + "."
    elif problems == catalog.problems:  # no conversion mends tensors that contradict the config
        verdict["fix"] = _convert_command(engine, catalog, model)
    return verdict


def _convert_command(engine: str, catalog: Catalog, model: str | os.PathLike[str]) -> str | None:
    try:
        plan = plan_for_engine(catalog, engine)
    except InputError:
        return None
    argv = ["snugfit", "convert", os.fspath(model), "OUT", "--for", engine]
    if revision := revision_of(model):
        argv += ["--revision", revision]
    if base_model := base_model_of(model):
        argv += ["--base-model", base_model]
    if plan.looks_lossy:
        argv.append("--allow-lossy")
    return shlex.join(argv)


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


def _contradictions(catalog: Catalog, duplicates: Counter[str]) -> Iterator[str]:
    """The commonest ways in which tensors contradict the config. `verify` checks every tensor against the model."""
    config = catalog.checkpoint.config
    text_config = config.get("text_config") or config
    entries = {}
    for name, entry in published(catalog.entries, config).items():
        if not is_vision(name) and not is_prediction_layer(name, config):
            entries[name] = entry
    yield from _wrong_shapes(entries, text_config)
    yield from _missing_weights(_weights_by_block(catalog, entries, duplicates), text_config)


def _wrong_shapes(entries: dict[str, Entry], text_config: dict[str, Any]) -> Iterator[str]:
    """Reports a kind of tensor if none has the config's shape. Some blocks may be wider, and an embedding longer."""
    for endings, keys in _SHAPE_KEYS.items():
        alike = [entry for name, entry in entries.items() if name.endswith(endings) and entry.shape[-1] != 1]
        sizes = [text_config.get(key) for key in keys]
        if alike and not any(_has_sizes(entry, sizes) for entry in alike):
            entry = alike[0]
            yield f"{entry.name} is {list(entry.shape)}, which contradicts {' and '.join(keys)} in config.json."


def _has_sizes(entry: Entry, sizes: list[Any]) -> bool:
    pairs = zip(sizes, entry.shape, strict=False)
    return all(stated == size for stated, size in pairs if isinstance(stated, int))


def _weights_by_block(catalog: Catalog, entries: dict[str, Entry], duplicates: Counter[str]) -> dict[int, Counter[str]]:
    """For each block, how many weights of each name it stores. Its experts are counted under one name."""
    blocks: dict[int, Counter[str]] = defaultdict(Counter)
    for name, entry in entries.items():
        match = _BLOCK_WEIGHT.fullmatch(name)
        if match and not catalog.is_padding_bias(entry):
            name_in_block = re.sub(r"experts\.\d+", "experts.*", match["name"])
            blocks[int(match["block"])][name_in_block] += 1 + duplicates[expert_of(entry.name)]
    return blocks


def _missing_weights(blocks: dict[int, Counter[str]], text_config: dict[str, Any]) -> Iterator[str]:
    num_layers = text_config.get("num_hidden_layers")
    repeats_blocks = any(value and _REPEATS_BLOCKS.search(key) for key, value in text_config.items())
    if blocks and isinstance(num_layers, int) and num_layers > len(blocks) and not repeats_blocks:
        yield f"config.json says num_hidden_layers is {num_layers}, but {len(blocks)} are stored."
    for index, weights in blocks.items():
        for other_weights in blocks.values():
            if weights < other_weights and _looks_lost(weights, other_weights, text_config):
                yield f"Block {index} lacks {min(other_weights - weights)}, which other blocks have."
                break


def _looks_lost(weights: Counter[str], other_weights: Counter[str], text_config: dict[str, Any]) -> bool:
    """Blocks may differ by whole modules, such as an indexer. They do not by one projection, or by some experts."""
    missing = list(other_weights - weights)
    if any(name in weights for name in missing):
        return True
    if missing == ["self_attn.v_proj.weight"] and text_config.get("attention_k_eq_v"):
        return False
    return len(missing) == 1 and "norm" not in missing[0]
