"""Which layers are quantized, on what grid and into what format. All of it is settled from the headers."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from snugfit.compatibility.facts import weight_facts
from snugfit.compatibility.plan import Move, Plan
from snugfit.compatibility.rules import broken_rules, engine_named
from snugfit.compatibility.targets import FORMATS, Target, engine_targets, format_named
from snugfit.errors import InputError
from snugfit.layouts import Entry, Scheme
from snugfit.layouts.names import published
from snugfit.layouts.writing import planned_entry
from snugfit.model.skeleton import Skeleton

log = logging.getLogger(__name__)

SCHEMES = {"W4A16": 4, "W8A16": 8}
ENGINE_GROUP_SIZES = (128, 64, 32)  # what vLLM's kernels take, beside a whole row
WHOLE_ROW = -1
_LEAST_GROUP_SIZE = 8


@dataclass(frozen=True)
class Request:
    bits: int
    group_size: int
    target: Target
    engine: str | None

    @classmethod
    def parse(cls, scheme: str, group_size: int | None, format: str | None, engine: str | None) -> "Request":
        if scheme.upper() not in SCHEMES:
            raise InputError(f"--scheme {scheme} is not known. Choose {' or '.join(SCHEMES)}.")
        if group_size not in (None, WHOLE_ROW) and (group_size or 0) < _LEAST_GROUP_SIZE:
            raise InputError(f"--group-size {group_size}: use 32, 64 or 128, or -1 for one scale a row.")
        bits, format, engine = SCHEMES[scheme.upper()], format and format_named(format), engine and engine_named(engine)
        targets = engine_targets(engine, format) if engine else [FORMATS[format or "compressed-tensors"]]
        for target in sorted(targets, key=lambda target: target.format != "compressed-tensors"):
            size = group_size or max(target.group_sizes or ENGINE_GROUP_SIZES)
            if bits in target.bits and size in (target.group_sizes or [size]):
                return cls(bits, size, target, engine)
        groups = f" in groups of {group_size}" if group_size else ""
        floats = " `snugfit convert` writes fp8 and bf16." if not targets[0].bits else ""
        raise InputError(f"{engine or format} does not take {scheme.upper()}{groups}.{floats}")


@dataclass(frozen=True)
class Layers:
    plan: Plan
    moves: dict[str, Move]  # of the layers to quantize, by module name
    group_size: int


def choose_layers(skeleton: Skeleton, request: Request, ignore: Sequence[str], embedding: bool) -> Layers:
    entries = {
        f"{block}.{name}": entry
        for index, block in enumerate(skeleton.block_names)
        for name, entry in skeleton.linears(index)
    }
    target, gguf = request.target, request.target.format == "gguf"
    # llama.cpp quantizes these two as well, and at 8 bits they cost next to nothing.
    ends = [skeleton.embedding_name, skeleton.head_name] if gguf else [skeleton.embedding_name] * embedding
    for name in ends:
        if skeleton.entries[f"{name}.weight"] not in entries.values():
            entries[name] = skeleton.entries[f"{name}.weight"]
    if embedding and not gguf:
        log.warning("A quantized embedding runs in snugfit. transformers does not load it, nor vLLM if it is tied.")
    entries = _without_ignored(skeleton, entries, ignore)
    size = request.group_size
    if size != WHOLE_ROW:
        entries, size = _settle_groups(entries, size, target.group_sizes or ENGINE_GROUP_SIZES)
    if not entries:
        raise InputError("No layer is left to quantize. Check --ignore, or try --group-size -1.")

    # Engines cast scales to the model's dtype, so a finer one would not survive loading.
    scheme = Scheme(
        request.bits, size if size > 0 else None, scale_dtype=target.scale_dtype or skeleton.catalog.model_dtype
    )
    schemes = {
        e.name: replace(scheme, bits=8) if gguf and not embedding and n in ends else scheme for n, e in entries.items()
    }
    plan = _plan(skeleton, "compressed-tensors" if gguf else target.format, schemes, rename=request.engine is not None)
    _check_engine(skeleton, request, plan)
    by_source = {move.source.name: move for move in plan.moves}
    return Layers(plan, {name: by_source[entry.name] for name, entry in entries.items()}, size)


def _plan(skeleton: Skeleton, format: str, schemes: dict[str, Scheme], rename: bool) -> Plan:
    moves = []
    for published_name, entry in published(skeleton.catalog.entries, skeleton.model.config.model_type).items():
        name = published_name if rename else entry.name
        if entry.name in schemes:
            moves.append(Move(entry, planned_entry(format, name, entry.shape, schemes[entry.name])))
        else:
            moves.append(
                Move(entry, Entry(name, entry.shape, (name,)), skeleton.checkpoint.tensors[entry.tensors[0]].dtype)
            )
    return Plan(format, moves)


def _check_engine(skeleton: Skeleton, request: Request, plan: Plan) -> None:
    gguf = request.target.format == "gguf"
    engine = request.engine or ("llama.cpp" if gguf else "vllm")
    facts = weight_facts(skeleton.model.config.model_type, request.target.format, plan.entries)
    for rule in broken_rules(engine, facts):
        if request.engine or gguf:
            raise InputError(f"{engine} would not load the result. {rule['reason']}")
        log.warning("vLLM will not load this. %s", rule["reason"])


def _without_ignored(skeleton: Skeleton, entries: dict[str, Entry], ignore: Sequence[str]) -> dict[str, Entry]:
    all_names = [name for name, _ in skeleton.model.named_modules()]
    for pattern in ignore:
        hit = {name for name, entry in entries.items() if _matches(pattern, name) or _matches(pattern, entry.stem)}
        if not hit and not any(_matches(pattern, name) for name in all_names):
            log.warning("--ignore %s matches no layer.", pattern)
        entries = {name: entry for name, entry in entries.items() if name not in hit}
    return entries


def _matches(pattern: str, name: str) -> bool:
    """A `re:` pattern as in llm-compressor, or a name or glob for any run of whole parts of the layer's name."""
    if not pattern.startswith("re:"):
        return fnmatchcase(f".{name}.", f"*.{pattern}.*")
    try:
        return re.match(pattern.removeprefix("re:"), name) is not None
    except re.error as error:
        raise InputError(f"--ignore {pattern} is not a valid pattern: {error}.") from None


def _settle_groups(entries: dict[str, Entry], asked: int, allowed: Sequence[int]) -> tuple[dict[str, Entry], int]:
    def divided_by(size: int) -> dict[str, Entry]:
        return {name: entry for name, entry in entries.items() if entry.shape[1] % size == 0}

    size = max([asked, *(size for size in allowed if 0 < size < asked)], key=lambda size: len(divided_by(size)))
    if size != asked:
        width = next(entry.shape[1] for entry in entries.values() if entry.shape[1] % asked)
        log.warning("Groups of %d do not divide rows of %d, so groups of %d are used.", asked, width, size)
    divided = divided_by(size)
    if left := [entry for name, entry in entries.items() if name not in divided]:
        log.warning(
            "%d layers, such as %s, stay in float: groups of %d do not divide rows of %d. --group-size -1 would.",
            *(len(left), left[0].stem, size, left[0].shape[1]),
        )
    return divided, size
