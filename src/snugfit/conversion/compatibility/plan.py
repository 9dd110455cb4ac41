"""Where each stored tensor goes in a conversion, and what is lost on the way."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product

from snugfit.checkpoint.header import FLOAT_DTYPES, TensorSpec
from snugfit.config.scheme import Scheme
from snugfit.conversion.compatibility.architectures import stays_float32, transformers_reads_separate_experts
from snugfit.conversion.compatibility.facts import checkpoint_facts, planned_facts
from snugfit.conversion.compatibility.rules import broken_rules
from snugfit.conversion.compatibility.targets import FORMATS, Target, engine_targets, exact_scheme, rounded_scheme
from snugfit.formats.layouts import Catalog, Entry
from snugfit.formats.layouts.names import CACHE_SCALES, is_block_linear, published
from snugfit.formats.layouts.roles import role_of
from snugfit.formats.layouts.writing import planned_entry
from snugfit.utils.errors import InputError

_UNREAD_SCALES = (".output_scale", ".output_zero_point", ".input_scale_ub")
_USUALLY_FLOAT = ("router", "vision", "embedding")


@dataclass(frozen=True)
class Move:
    source: Entry
    target: Entry
    dtype: str | None = None  # of a target that is not quantized
    loss: str | None = None
    rounds_again: bool = False


@dataclass(frozen=True)
class Plan:
    format: str
    moves: list[Move]
    dropped: list[str] = field(default_factory=list)  # tensors that mean nothing in the target
    added: dict[str, TensorSpec] = field(default_factory=dict)  # scales to be measured, or copied in another shape

    @property
    def losses(self) -> dict[str, list[str]]:
        """Each cause, with its layers."""
        losses: dict[str, list[str]] = {}
        for move in self.moves:
            if move.loss:
                losses.setdefault(move.loss, []).append(move.source.stem)
        return losses

    @property
    def looks_lossy(self) -> bool:
        """From headers alone. Float32 scales all but never fit float16."""
        changes = {
            (m.source.scheme.scale_dtype, m.target.scheme.scale_dtype)
            for m in self.moves
            if m.source.scheme and m.target.scheme
        }
        return bool(self.losses) or ("F32", "F16") in changes

    @cached_property
    def entries(self) -> dict[str, Entry]:
        return {move.target.name: move.target for move in self.moves}


def plan_for_engine(catalog: Catalog, engine: str, format: str | None = None, bits: int | None = None) -> Plan:
    """An exact plan if the engine takes one, and else the first that it takes."""
    if final := [rule["reason"] for rule in broken_rules(engine, checkpoint_facts(catalog)) if rule.get("final")]:
        raise InputError(f"No conversion makes this load in {engine}. {final[0]}")
    targets = engine_targets(engine, format)
    if format is None and engine != "llama.cpp":
        own = FORMATS.get(catalog.format) if catalog.quantized else Target(catalog.format)
        targets = [*([own] if own else []), *targets]
    in_float_choices: list[tuple[str, ...]] = [_USUALLY_FLOAT]
    if any(role_of(entry.name) == "embedding" for entry in catalog.quantized):  # an engine may take it as it is
        in_float_choices.append(("router", "vision"))
    plans = []
    refusal = ""
    for target, in_float in product(targets, in_float_choices):
        try:
            plan = plan_conversion(catalog, target, bits, in_float)
        except InputError as error:
            refusal = refusal or str(error)
            continue
        if broken := broken_rules(engine, planned_facts(catalog.checkpoint.config, plan.format, plan.entries)):
            refusal = broken[0]["reason"]
        else:
            plans.append(plan)
    if not plans:
        raise InputError(f"No conversion{f' to {format}' if format else ''} makes this load in {engine}. {refusal}")
    return min(
        plans, key=lambda plan: (any(move.rounds_again for move in plan.moves), bool(plan.losses), _widest(plan))
    )


def plan_conversion(catalog: Catalog, target: Target, bits: int | None = None, in_float: tuple[str, ...] = ()) -> Plan:
    """`bits` is the width for layers that must be rounded again, and `in_float` the roles that leave quantization."""
    if not catalog.quantized and target.bits and target.format != "gguf":
        raise InputError(
            f"{catalog.checkpoint.folder} is not quantized. Use `snugfit compress --format {target.format}`."
        )
    if target.format == "gguf":
        in_float = ()
    elif target.format != "compressed-tensors":
        in_float = _USUALLY_FLOAT
    entries = entries_to_write(catalog, changes_experts=target.format == "fp8" and not catalog.quantized)
    dropped = [name for name, entry in entries.items() if is_dropped(catalog, entry, target)]
    for name in dropped:
        del entries[name]
    moves = [_move(catalog, name, entry, target, bits, in_float) for name, entry in entries.items()]
    moves = _agreeing(moves, target)
    reshaped = _scalars_as_vectors(catalog, moves) if target.format == "compressed-tensors" else {}
    return Plan(target.format, moves, dropped, reshaped)


def _scalars_as_vectors(catalog: Catalog, moves: list[Move]) -> dict[str, TensorSpec]:
    """Other formats store a single scale with no dimensions, and transformers wants compressed-tensors' with one."""
    stored_names: dict[str, str] = {}
    for move in moves:
        if move.target.scheme:
            stems = move.target.stem, move.source.stem
            stored_names |= {name: name.replace(*stems) for name in move.target.tensors}
        elif move.target.name.endswith(CACHE_SCALES):
            stored_names[move.target.name] = move.source.name
    stored = {name: catalog.checkpoint.tensors[stored_name] for name, stored_name in stored_names.items()}
    return {name: TensorSpec(tensor.dtype, (1,)) for name, tensor in stored.items() if tensor.shape == ()}


def entries_to_write(catalog: Catalog, changes_experts: bool) -> dict[str, Entry]:
    """By their published names. Stacked experts are taken apart, unless transformers could not stack them again."""
    config = catalog.checkpoint.config
    entries = published(catalog.entries, str(config.get("model_type")))
    is_stacked = any(entry.first_row for entry in entries.values())
    if is_stacked and not changes_experts and not transformers_reads_separate_experts(config):
        return dict(catalog.entries)
    return entries


def _move(
    catalog: Catalog, name: str, source: Entry, target: Target, bits: int | None, in_float: tuple[str, ...]
) -> Move:
    def to_float(loss: str | None) -> Move:
        stored = catalog.checkpoint.tensors[source.tensors[0]].dtype
        dtype = catalog.model_dtype if source.scheme and source.scheme.kind != "float" else stored
        if source.scheme and source.scheme.kind == "float":
            dtype, loss = source.scheme.scale_dtype, None
        is_kept = dtype == "F32" and stays_float32(name, catalog.checkpoint.config)
        if target.format == "bf16" and dtype in FLOAT_DTYPES and dtype != "BF16" and not is_kept:
            dtype, loss = "BF16", loss or f"bf16 has fewer digits than {dtype}"
        return Move(source, Entry(name, source.shape, (name,)), dtype, loss)

    def rounded(loss: str) -> Move:
        width = bits or (source.scheme.bits if source.scheme else 8)
        scheme = rounded_scheme(width, source.shape[1], target, catalog.model_dtype) if is_block_linear(name) else None
        if scheme is None:
            return to_float(f"{loss}, so weights are rounded to float" if source.scheme else None)
        entry = planned_entry(target.format, name, source.shape, scheme)
        return Move(source, entry, loss=f"{loss}, so weights are rounded again", rounds_again=True)

    if source.scheme is None or source.scheme.kind == "float":
        return rounded("the source is not fp8") if target.format == "fp8" and not catalog.quantized else to_float(None)
    if role_of(name) in in_float:
        return to_float("routers, towers and embeddings are rounded to float, as engines expect")
    schemes = {part.scheme and exact_scheme(part.scheme, source.shape[1], target) for part in source.parts or [source]}
    scheme = schemes.pop()
    if isinstance(scheme, str):
        return rounded(scheme)
    if (
        scheme is None
        or schemes
        or (source.parts and scheme.kind != "int" and (scheme.block_rows != 1 or scheme.kind == "nvfp4"))
    ):
        return rounded("the parts of a fused layer do not share their scales")
    if source.parts and scheme.activations == "static":  # each part had its own scale
        scheme = replace(scheme, activations="dynamic", activation_config=None)
    return Move(source, planned_entry(target.format, name, source.shape, scheme, source))


def _agreeing(moves: list[Move], target: Target) -> list[Move]:
    """One config describes all layers, so zero points and group indices are stored for all or none."""
    schemes = [move.target.scheme for move in moves if move.target.scheme]
    if target.format in ("gptq", "awq", "fp8") and len({(s.bits, s.group_size, s.block_rows) for s in schemes}) > 1:
        raise InputError(
            f"{target.format} needs one scheme for all layers, and these have several. Use compressed-tensors."
        )
    zero_points = {scheme.bits for scheme in schemes if not scheme.symmetric}
    shuffled = any(scheme.shuffled for scheme in schemes)

    def agreed(move: Move, scheme: Scheme) -> Move:
        scheme = replace(scheme, symmetric=scheme.bits not in zero_points, shuffled=shuffled)
        return replace(
            move, target=planned_entry(target.format, move.target.name, move.target.shape, scheme, move.source)
        )

    return [agreed(m, m.target.scheme) if m.target.scheme and m.target.scheme.kind == "int" else m for m in moves]


def is_dropped(catalog: Catalog, entry: Entry, target: Target) -> bool:
    meaningless = _UNREAD_SCALES if target.activations else _UNREAD_SCALES + CACHE_SCALES
    return entry.name.endswith(meaningless) or catalog.is_padding_bias(entry)


def _widest(plan: Plan) -> int:
    """Among equals, a plan that does not widen the weights."""
    return max(
        (move.target.scheme.bits for move in plan.moves if move.target.scheme and not move.rounds_again), default=0
    )
