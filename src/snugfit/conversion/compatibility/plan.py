"""Plans a conversion from headers alone: what each stored tensor becomes, and what is lost."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

from snugfit.checkpoint.header import FLOAT_DTYPES, TensorSpec
from snugfit.config.scheme import Scheme
from snugfit.conversion.compatibility.architectures import Config, stays_float32, transformers_experts
from snugfit.conversion.compatibility.facts import checkpoint_facts, planned_facts
from snugfit.conversion.compatibility.published_names import published
from snugfit.conversion.compatibility.rules import broken_rules
from snugfit.conversion.compatibility.targets import FORMATS, Target, engine_targets, exact_scheme, requantized_scheme
from snugfit.formats.layouts import Catalog, Entry, mxfp4
from snugfit.formats.layouts.names import CACHE_SCALES, is_block_linear, is_stack_of_experts
from snugfit.formats.layouts.roles import role_of
from snugfit.formats.layouts.writing import planned_entry
from snugfit.utils.errors import InputError

_UNREAD_SCALES = (".output_scale", ".output_zero_point", ".input_scale_ub")
_DEFAULT_FLOAT_ROLES = ("router", "vision", "embedding")


class SourceEntries(NamedTuple):
    """The source's entries by the names to write, with stacks of experts left whole and with them taken apart."""

    stacked: Mapping[str, Entry]
    separated: Mapping[str, Entry]


@dataclass(frozen=True)
class Move:
    """One source entry, and the entry that it becomes in the output."""

    source: Entry
    target: Entry
    dtype: str | None = None  # set if the target is not quantized
    loss: str | None = None  # why the values change, if they do
    requantize: bool = False  # whether it is dequantized and rounded to the target's scheme


@dataclass(frozen=True)
class Plan:
    format: str
    moves: list[Move]
    dropped: list[str] = field(default_factory=list)  # tensors that mean nothing in the target
    added: dict[str, TensorSpec] = field(default_factory=dict)  # scales to be calibrated, or copied in another shape
    modules: dict[str, str] = field(default_factory=dict)  # the stem of each linear layer, by transformers' name for it
    transposed: frozenset[Entry] = frozenset()  # the sources that are stored as [inputs, outputs] when in float

    @property
    def losses(self) -> dict[str, list[str]]:
        """The names of the layers that change, by the cause."""
        losses: dict[str, list[str]] = {}
        for move in self.moves:
            if move.loss:
                losses.setdefault(move.loss, []).append(move.source.stem)
        return losses

    @property
    def looks_lossy(self) -> bool:
        """An estimate from the headers alone. Float32 scales almost never fit float16 exactly."""
        if self.losses:
            return True
        for move in self.moves:
            before = move.source.scheme
            after = move.target.scheme
            if before and after and before.scale_dtype == "F32" and after.scale_dtype == "F16":
                return True
        return False

    @property
    def requantizes(self) -> bool:
        return any(move.requantize for move in self.moves)

    @cached_property
    def entries(self) -> dict[str, Entry]:
        return {move.target.name: move.target for move in self.moves}


def plan_for_engine(
    catalog: Catalog,
    engine: str,
    format: str | None = None,
    bits: int | None = None,
    source: SourceEntries | None = None,
) -> Plan:
    """The plan that loses least among those whose output the engine loads. Of equals, the engine's first target."""
    for rule in broken_rules(engine, checkpoint_facts(catalog)):
        is_mended_by_one_width = catalog.checkpoint.is_gguf and "mixed-mlp" in rule.get("faults", ())
        if rule.get("final") and not is_mended_by_one_width:
            raise InputError(f"No conversion makes this load in {engine}. {rule['reason']}")
    targets = _candidate_targets(catalog, engine, format, bits)
    float_role_choices: list[tuple[str, ...]] = [_DEFAULT_FLOAT_ROLES]
    if any(role_of(entry.name) == "embedding" for entry in catalog.quantized):  # the engine may load it quantized
        float_role_choices.append(("router", "vision"))

    plans = []
    reason = ""
    for target, float_roles in product(targets, float_role_choices):
        try:
            plan = plan_conversion(catalog, target, bits, float_roles, source)
        except InputError as error:
            reason = reason or str(error)
            continue
        broken = broken_rules(engine, planned_facts(catalog.checkpoint.config, plan.format, plan.entries))
        if broken:
            reason = broken[0]["reason"]
        else:
            plans.append(plan)
    if not plans:
        conversion = f"conversion to {format}" if format else "conversion"
        raise InputError(f"No {conversion} makes this load in {engine}. {reason}")
    return min(plans, key=_cost)


def _candidate_targets(catalog: Catalog, engine: str, format: str | None, bits: int | None) -> list[Target]:
    """The engine's targets. If no format is asked for, the source's format is tried before them."""
    targets = engine_targets(engine, format)
    if format is not None or engine == "llama.cpp":
        return targets
    if not catalog.quantized or catalog.format == mxfp4.METHOD:
        return [Target(catalog.format), *targets]
    if catalog.checkpoint.is_gguf:  # its layers differ in type, and engines fuse only those that are alike
        one_width = Target("compressed-tensors", bits=(bits or 8,), group_sizes=(32,), kinds=("mxfp4",))
        return [one_width, *targets]
    if catalog.format in FORMATS:
        return [FORMATS[catalog.format], *targets]
    return targets


def _cost(plan: Plan) -> tuple[int, bool, int]:
    """Each layer that is requantized is worst, then any other loss, and then repacking into more bits."""
    repacked_bits = [move.target.scheme.bits for move in plan.moves if move.target.scheme and not move.requantize]
    requantized = [move for move in plan.moves if move.requantize]
    return len(requantized), bool(plan.losses), max(repacked_bits, default=0)


def plan_conversion(
    catalog: Catalog,
    target: Target,
    bits: int | None = None,
    float_roles: tuple[str, ...] = (),
    source: SourceEntries | None = None,
) -> Plan:
    """`bits` is for the layers that must be requantized. Layers with one of the `float_roles` are dequantized.

    It takes a model to make `source`. Without it, the plan has the tensors as they are stored.
    """
    if target.format == mxfp4.METHOD:
        return _copy_of(catalog)
    if not catalog.quantized and target.bits and target.format != "gguf":
        raise InputError(
            f"{catalog.checkpoint.folder} is not quantized. Use `snugfit compress --format {target.format}`."
        )
    if target.format == "gguf":
        float_roles = ()
    elif target.format != "compressed-tensors":
        float_roles = _DEFAULT_FLOAT_ROLES
    config = catalog.checkpoint.config
    separates = separates_experts(config, target.format, _quantizes_stacks(catalog, target))
    source = source or SourceEntries(catalog.entries, catalog.entries)
    entries = published(source.separated if separates else source.stacked, config)
    dropped = [name for name, entry in entries.items() if is_dropped(catalog, entry, target)]
    for name in dropped:
        del entries[name]
    planner = _MovePlanner(catalog, target, bits, float_roles)
    moves = [planner.move(name, entry) for name, entry in entries.items()]
    moves = _unify_schemes(moves, target)
    reshaped = _scalars_as_vectors(catalog, moves) if target.format == "compressed-tensors" else {}
    return Plan(target.format, moves, dropped=dropped, added=reshaped)


def _quantizes_stacks(catalog: Catalog, target: Target) -> bool:
    if not catalog.quantized:
        return target.format == "fp8"
    return target.format != "bf16" and any(is_stack_of_experts(entry) for entry in catalog.quantized)


def _copy_of(catalog: Catalog) -> Plan:
    """The plan that copies every tensor as it is stored."""
    moves = []
    for name, tensor in catalog.checkpoint.tensors.items():
        entry = Entry(name, tensor.shape, (name,))
        moves.append(Move(entry, entry, tensor.dtype))
    return Plan(catalog.format, moves)


def _scalars_as_vectors(catalog: Catalog, moves: list[Move]) -> dict[str, TensorSpec]:
    """Gives scalar scales the shape [1], which transformers requires of compressed-tensors. Other formats use []."""
    source_names: dict[str, str] = {}
    for move in moves:
        if move.target.scheme:
            for name in move.target.tensors:
                source_names[name] = name.replace(move.target.stem, move.source.stem)
        elif move.target.name.endswith(CACHE_SCALES):
            source_names[move.target.name] = move.source.name
    specs = {}
    for name, source_name in source_names.items():
        tensor = catalog.checkpoint.tensors[source_name]
        if tensor.shape == ():
            specs[name] = TensorSpec(tensor.dtype, (1,))
    return specs


def separates_experts(config: Config, format: str, changes_experts: bool) -> bool:
    """Whether stacked experts are written one by one. Unchanged ones stay stacked if transformers needs them so."""
    return changes_experts or transformers_experts(config, format) != "stacked"


@dataclass(frozen=True)
class _MovePlanner:
    """Decides whether an entry is repacked exactly, requantized, or stored in float."""

    catalog: Catalog
    target: Target
    bits: int | None
    float_roles: tuple[str, ...]

    def move(self, name: str, source: Entry) -> Move:
        if source.scheme is None or source.scheme.kind == "float":
            if self.target.format == "fp8" and not self.catalog.quantized:
                return self._requantized(name, source, "the source is not fp8")
            return self._to_float(name, source, loss=None)
        if role_of(name) in self.float_roles:
            loss = "routers, vision encoders and embeddings are rounded to float, as engines expect"
            return self._to_float(name, source, loss)

        schemes: set[Scheme | str | None] = set()
        for part in source.parts or [source]:
            schemes.add(exact_scheme(part.scheme, source.shape[1], self.target) if part.scheme else None)
        parts_differ = len(schemes) > 1
        scheme = schemes.pop()
        if isinstance(scheme, str):
            return self._requantized(name, source, cause=scheme)
        if scheme is None or parts_differ or (source.parts and not _can_concatenate(scheme)):
            return self._requantized(name, source, "the parts of a fused layer do not share their scales")
        if source.parts and scheme.activations == "static":  # each part had a different activation scale
            scheme = replace(scheme, activations="dynamic", activation_config=None)
        return Move(source, planned_entry(self.target.format, name, source.shape, scheme, source))

    def _requantized(self, name: str, source: Entry, cause: str) -> Move:
        scheme = None
        if is_block_linear(name):
            source_bits = source.scheme.bits if source.scheme else 8
            bits = self.bits or source_bits
            scheme = requantized_scheme(bits, source.shape[1], self.target, self.catalog.model_dtype)
        if scheme is None:
            loss = f"{cause}, so weights are rounded to float" if source.scheme else None
            return self._to_float(name, source, loss)
        entry = planned_entry(self.target.format, name, source.shape, scheme)
        return Move(source, entry, loss=f"{cause}, so weights are rounded again", requantize=True)

    def _to_float(self, name: str, source: Entry, loss: str | None) -> Move:
        checkpoint = self.catalog.checkpoint
        if source.scheme is None:
            dtype = checkpoint.tensors[source.tensors[0]].dtype
        elif source.scheme.kind == "float":  # it is only sparse, so unpacking it loses nothing
            dtype = source.scheme.scale_dtype
            loss = None
        else:
            dtype = self.catalog.model_dtype
        keeps_float32 = dtype == "F32" and stays_float32(name, checkpoint.config)
        if checkpoint.is_gguf and self.catalog.format == "bf16":  # a GGUF has its norms in float32 whatever its type
            keeps_float32 = dtype == "F32"
        if self.target.format == "bf16" and dtype in FLOAT_DTYPES and dtype != "BF16" and not keeps_float32:
            loss = loss or f"bf16 has fewer digits than {dtype}"
            dtype = "BF16"
        return Move(source, Entry(name, source.shape, (name,)), dtype=dtype, loss=loss)


def _can_concatenate(scheme: Scheme) -> bool:
    """Whether layers in this scheme can be fused row after row. Float kinds cannot if rows share any scale."""
    if scheme.kind == "int":
        return True
    return scheme.block_rows == 1 and scheme.kind != "nvfp4"


def _unify_schemes(moves: list[Move], target: Target) -> list[Move]:
    """One config describes all layers, so zero points and group indices are stored for all of them or for none."""
    schemes = [move.target.scheme for move in moves if move.target.scheme]
    distinct = {(scheme.bits, scheme.group_size, scheme.block_rows) for scheme in schemes}
    if target.format in ("gptq", "awq", "fp8") and len(distinct) > 1:
        raise InputError(
            f"{target.format} needs one scheme for all layers, and these have several. Use compressed-tensors."
        )
    asymmetric_bits = {scheme.bits for scheme in schemes if not scheme.symmetric}
    shuffled = any(scheme.shuffled for scheme in schemes)
    unified = []
    for move in moves:
        scheme = move.target.scheme
        if scheme and scheme.kind == "int":
            scheme = replace(scheme, symmetric=scheme.bits not in asymmetric_bits, shuffled=shuffled)
            entry = planned_entry(target.format, move.target.name, move.target.shape, scheme, move.source)
            move = replace(move, target=entry)
        unified.append(move)
    return unified


def is_dropped(catalog: Catalog, entry: Entry, target: Target) -> bool:
    """Whether the tensor means nothing in the target format."""
    meaningless = _UNREAD_SCALES if target.activations else _UNREAD_SCALES + CACHE_SCALES
    return entry.name.endswith(meaningless) or catalog.is_padding_bias(entry)
