"""Which layers are quantized, on what grid and under what names. It is settled before any work."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property

from snugfit.architectures.experts import Expert
from snugfit.architectures.meta_model import MetaModel, linear_names
from snugfit.checkpoint.header import TensorSpec
from snugfit.compression.calibration.tasks import Task
from snugfit.compression.recipe import Selection
from snugfit.compression.request import Request
from snugfit.compression.selection import Selector
from snugfit.config.presets import ENGINE_GROUP_SIZES, SCALE_DTYPES, WHOLE_ROW, has_free_groups, with_dividing_groups
from snugfit.config.scheme import Scheme
from snugfit.conversion.compatibility.facts import planned_facts
from snugfit.conversion.compatibility.plan import Move, Plan, entries_to_write, is_dropped
from snugfit.conversion.compatibility.rules import broken_rules, conditions
from snugfit.conversion.compatibility.targets import FORMATS
from snugfit.formats.codecs.slices import read_slice
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts.compressed_tensors import activation_arguments
from snugfit.formats.layouts.names import is_vision
from snugfit.formats.layouts.writing import planned_entry
from snugfit.planner.vllm import can_shard_heads
from snugfit.quantization.activations import ActivationQuantizer
from snugfit.quantization.pruning import QUAD, is_pruned
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)

_SAMPLED_ROWS = 8


@dataclass(frozen=True)
class Layers:
    meta_model: MetaModel
    request: Request
    tasks: dict[str, Task]  # by module name

    @property
    def group_size(self) -> int:
        """The commonest."""
        sizes = Counter(task.scheme.group_size for task in self.tasks.values() if task.scheme)
        return max(sizes, key=sizes.__getitem__, default=None) or WHOLE_ROW

    @cached_property
    def plan(self) -> Plan:
        added = dict(self._scales.values())
        return Plan(self.request.format, list(self._moves.values()), added=added)

    def move_of(self, parameter: str) -> Move:
        return self._moves[self.meta_model.entries[parameter].name]

    def stored_name_of_scale(self, name: str) -> str:
        return self._scales[name][0]

    def with_schemes(self, schemes: dict[str, Scheme]) -> "Layers":
        changed = {name: replace(self.tasks[name], scheme=scheme) for name, scheme in schemes.items()}
        return replace(self, tasks=self.tasks | changed)

    def check_engine(self) -> None:
        request = self.request
        engine = request.engine or ("llama.cpp" if request.is_gguf else "vllm")
        scales = {name: Entry(name, spec.shape, (name,)) for name, spec in self.plan.added.items()}
        facts = planned_facts(self.meta_model.checkpoint.config, request.target.format, self.plan.entries | scales)
        for rule in broken_rules(engine, facts):
            if request.engine or request.is_gguf:
                raise InputError(f"{engine} would not load the result. {rule['reason']}")
            log.warning("vLLM will not load this. %s", rule["reason"])
        if request.engine and (needs := conditions(engine, facts)):
            log.warning("%s loads the result, %s.", engine, ", ".join(needs))
        if request.engine == "vllm" and request.ranks > 1:
            heads = self.meta_model.config.num_attention_heads
            if not can_shard_heads(
                heads, getattr(self.meta_model.config, "num_key_value_heads", 0) or heads, request.ranks
            ):
                log.warning("vLLM cannot cut %d heads in %d. Give it --pipeline-parallel-size.", heads, request.ranks)

    @cached_property
    def _moves(self) -> dict[str, Move]:
        meta_model, catalog = self.meta_model, self.meta_model.catalog
        schemes = {meta_model.entries[f"{name}.weight"].name: task.scheme for name, task in self.tasks.items()}
        entries = entries_to_write(catalog, changes_experts=any(".experts." in name for name in self.tasks))
        moves = {}
        # Other quantizers change names, and so does transformers when it saves experts stacked.
        rename = self.request.engine or catalog.quantized or any(entry.first_row for entry in entries.values())
        for published_name, entry in entries.items():
            name = published_name if rename else entry.name
            if scheme := schemes.get(entry.name):
                moves[entry.name] = Move(entry, planned_entry(self.request.format, name, entry.shape, scheme))
            elif not is_dropped(catalog, entry, FORMATS["bf16"]):  # an earlier quantizer's scales are stale
                dtype = catalog.model_dtype if entry.scheme else meta_model.checkpoint.tensors[entry.tensors[0]].dtype
                moves[entry.name] = Move(entry, Entry(name, entry.shape, (name,)), dtype)
        return moves

    @cached_property
    def _scales(self) -> dict[str, tuple[str, TensorSpec]]:
        """Those that calibration measures, by the name that it gives them."""
        is_fp8 = self.request.format == "fp8"
        plain = TensorSpec("F32", ()) if is_fp8 else TensorSpec(self.meta_model.catalog.model_dtype, (1,))
        scales = {}
        for name, task in self.tasks.items():
            if task.rounding and task.has_static_scale:
                is_global = task.rounding.strategy == "tensor_group"
                part, spec = ("input_global_scale", TensorSpec("F32", (1,))) if is_global else ("input_scale", plain)
                scales[f"{name}.{part}"] = f"{self.move_of(f'{name}.weight').target.stem}.{part}", spec
        for block in self.meta_model.block_names if self.request.recipe.method.cache_scales else ():
            stem = self.move_of(f"{block}.self_attn.o_proj.weight").target.stem.removesuffix(".o_proj")
            scales |= {f"{block}.self_attn.{part}": (f"{stem}.{part}", plain) for part in ("k_scale", "v_scale")}
        return scales


def choose_layers(meta_model: MetaModel, request: Request) -> Layers:
    recipe, selector = request.recipe, Selector(meta_model)
    ignored = selector.matching(request.ignore)
    in_blocks = (
        f"{block}.{n}" for index, block in enumerate(meta_model.block_names) for n, _ in meta_model.linears(index)
    )
    shapes = {name: _shape(meta_model, name) for name in in_blocks if name not in ignored}
    if recipe.method.cache_scales and (not meta_model.family.is_known or hasattr(meta_model.config, "kv_lora_rank")):
        raise InputError(
            f"Cache scales are not supported for {meta_model.model.config.model_type}'s kind of attention."
        )

    def selected(selection: Selection | None) -> set[str]:
        return set(selector.select(selection, shapes)) if selection else set()

    schemes: dict[str, Scheme] = {}
    for (selection, scheme), names in zip(
        recipe.schemes, selector.assign([s for s, _ in recipe.schemes], shapes), strict=True
    ):
        own = {name: shapes[name] for name in names}
        scheme = _settled(_as_stored(scheme, meta_model, request), own, request)
        around = _around_blocks(meta_model, request, selector, selection, scheme)
        schemes = _divided(dict.fromkeys(own, scheme) | around, meta_model, ignored) | schemes
    pruned = {name for name in selected(recipe.pruned) if shapes[name][1] % QUAD == 0}
    if kept := _pruned_already(meta_model, [name for name in shapes if name in schemes and name not in pruned]):
        log.warning("%d layers of the source are 2:4 sparse, and stay so.", len(kept))
    pruned |= kept
    smoothed = selected(recipe.smoothed)
    if recipe.schemes:  # a layer that stays as it is cannot take a fold
        smoothed &= schemes.keys() | pruned

    tasks = {}
    for name in dict.fromkeys([*shapes, *schemes]):
        if name in schemes or name in pruned or name in smoothed:
            rounding = _rounding(schemes[name]) if name in schemes else None
            tasks[name] = Task(_shape(meta_model, name), schemes.get(name), name in pruned, name in smoothed, rounding)
    if not tasks and not recipe.method.cache_scales:
        raise InputError("No layer is left to quantize. Check the targets, what is ignored, and the group size.")
    if not meta_model.family.is_known and (own_experts := _experts_with_own_code(meta_model, tasks)):
        if any(tasks[name].has_static_scale for name in own_experts):
            raise InputError(
                f"{own_experts[0]} is run by the model's own code, so its static scale cannot be measured."
            )
        log.warning("Experts that the model's own code runs are not calibrated, but rounded to nearest.")
    return Layers(meta_model, request, tasks)


def _pruned_already(meta_model: MetaModel, names: list[str]) -> set[str]:
    def is_sparse(name: str) -> bool:
        whole = meta_model.entries[f"{name}.weight"]
        entry = whole.parts[0] if whole.parts else whole
        rows, columns = range(min(_SAMPLED_ROWS, entry.shape[0])), range(entry.shape[1])
        return is_pruned(read_slice(meta_model.checkpoint, entry, rows, columns).dequantize())

    kinds = {name.rpartition(".")[2]: name for name in names}  # one of each spares a dense model the rest
    if meta_model.checkpoint.is_described or not any(map(is_sparse, kinds.values())):
        return set()
    return set(filter(is_sparse, names))


def _experts_with_own_code(meta_model: MetaModel, names: Iterable[str]) -> list[str]:
    module = meta_model.model.get_submodule
    return [n for n in names if ".experts." in n and not isinstance(module(n.rpartition(".")[0]), Expert)]


def _around_blocks(
    meta_model: MetaModel, request: Request, selector: Selector, selection: Selection, scheme: Scheme
) -> dict[str, Scheme]:
    """These stay in float unless they are asked for by a flag or by name. Their inputs are never rounded."""
    embedding, head = meta_model.embedding_name, meta_model.head_name
    tied = meta_model.entries[f"{embedding}.weight"] == meta_model.entries[f"{head}.weight"]
    named = replace(selection, targets=tuple(target for target in selection.targets if target != "Linear"))
    ends = {embedding if tied else name for name in selector.select(named, [embedding, head])}
    if request.embedding or (embedding in ends and not request.is_gguf):
        ends.add(embedding)
        if not request.is_gguf:
            log.warning("transformers does not load a quantized embedding.")
    vision_encoder = [name for name in linear_names(meta_model.model) if is_vision(name)]
    if not request.vision and (aimed_at := selector.select(named, vision_encoder)):
        log.warning("The targets include %s. The vision tower stays in float without --quantize-vision.", aimed_at[0])
    if request.vision and not meta_model.family.takes_images:
        raise InputError(f"--quantize-vision: snugfit does not run a vision tower of {meta_model.checkpoint.folder}.")
    plain = replace(scheme, activations=None, activation_config=None)
    schemes = dict.fromkeys(
        [*sorted(ends), *selector.select(selection, vision_encoder if request.vision else ())], plain
    )
    if request.is_gguf:  # llama.cpp quantizes both ends as well, and at 8 bits they cost next to nothing
        both = [embedding] if tied else [embedding, head]
        schemes |= dict.fromkeys(both, plain if request.embedding else replace(plain, bits=8))
    return schemes


def _as_stored(scheme: Scheme, meta_model: MetaModel, request: Request) -> Scheme:
    """Engines cast scales to the model's dtype, so a finer one would not survive loading."""
    usual = "F32" if request.format == "fp8" else meta_model.catalog.model_dtype
    return replace(scheme, scale_dtype=SCALE_DTYPES.get(scheme.kind) or request.target.scale_dtype or usual)


def _settled(scheme: Scheme, shapes: dict[str, tuple[int, int]], request: Request) -> Scheme:
    widths = [request.columns_on_a_rank(name, columns) for name, (_, columns) in shapes.items()]
    result = with_dividing_groups(scheme, widths, request.target.group_sizes or ENGINE_GROUP_SIZES)
    if (asked := scheme.group_size) and (size := result.group_size):
        rows = f"rows of {next((width for width in widths if width % asked), 0)}" + " on a rank" * (request.ranks > 1)
        if size != asked:
            log.warning("Groups of %d do not divide %s, so groups of %d are used.", asked, rows, size)
        if request.ranks > 1 and any(width % size for width in widths):
            log.warning("No group size suits %s. snugfit cuts them unevenly, and vLLM will refuse.", rows)
    return result


def _divided(schemes: dict[str, Scheme], meta_model: MetaModel, ignored: set[str]) -> dict[str, Scheme]:
    """Only a column's last block may be partial. Engines round activations in whole groups."""
    wanted = {name: scheme for name, scheme in schemes.items() if name not in ignored}
    left = [name for name, s in wanted.items() if _shape(meta_model, name)[1] % (s.group_size or 1)]
    if left:
        log.warning(
            "%d layers, such as %s, stay in float: groups of %d do not divide rows of %d.%s",
            *(len(left), left[0], wanted[left[0]].group_size, _shape(meta_model, left[0])[1]),
            " --group-size -1 would." * (has_free_groups(wanted[left[0]]) and wanted[left[0]].kind == "int"),
        )
    for name in left:
        del wanted[name]
    return wanted


@cache
def _rounding(scheme: Scheme) -> ActivationQuantizer | None:
    arguments = activation_arguments(scheme, Entry("", (), ()))
    return ActivationQuantizer.described_by(arguments) if arguments else None


def _shape(meta_model: MetaModel, name: str) -> tuple[int, int]:
    rows, columns = meta_model.entries[f"{name}.weight"].shape
    return rows, columns
