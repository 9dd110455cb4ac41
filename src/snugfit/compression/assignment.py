"""Applies a recipe to a model: which layers are quantized and in what scheme, and which are pruned or smoothed."""

import logging
from collections import Counter
from dataclasses import replace
from functools import cache

from snugfit.architectures.experts import Expert
from snugfit.architectures.linears import linear_names
from snugfit.architectures.meta_model import MetaModel
from snugfit.compression.calibration.tasks import Task
from snugfit.compression.layers import Layers
from snugfit.compression.recipe import Selection
from snugfit.compression.request import Request
from snugfit.compression.selection import Selector
from snugfit.compression.unreached import warn_of_unreached
from snugfit.config.gguf_mixes import gguf_scheme
from snugfit.config.presets import ENGINE_GROUP_SIZES, SCALE_DTYPES, has_free_groups, with_dividing_groups
from snugfit.config.scheme import Scheme
from snugfit.conversion.gguf import language_model_of
from snugfit.formats.codecs.slices import read_slice
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts.compressed_tensors import activation_arguments
from snugfit.formats.layouts.names import fused_set
from snugfit.quantization.activations import ActivationQuantizer
from snugfit.quantization.pruning import QUAD, is_pruned
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)

_SAMPLED_ROWS = 8  # that are read to tell whether a layer is 2:4 sparse
# A layer is narrow if it has no more rows than one tile of the engines' kernels, and many times as many columns.
_TILE_ROWS = 128
_NARROW_RATIO = 16

Shapes = dict[str, tuple[int, int]]  # by layer


def choose_layers(meta_model: MetaModel, request: Request) -> Layers:
    recipe = request.recipe
    selector = Selector(meta_model)
    ignored = selector.matching(request.ignore)
    shapes = _shapes_in_blocks(meta_model, ignored)
    if recipe.method.kv_cache_scales:
        _check_kv_cache_scales(meta_model)

    if request.is_gguf and not request.is_repacked:
        schemes = _assign_gguf_types(meta_model, request, selector, shapes, ignored)
    else:
        schemes = _assign_schemes(meta_model, request, selector, shapes, ignored)

    pruned = set()
    if recipe.pruned:
        pruned = {name for name in selector.select(recipe.pruned, shapes) if shapes[name][1] % QUAD == 0}
    may_be_pruned = [name for name in shapes if name in schemes and name not in pruned]
    already_pruned = set() if request.mix else _pruned_in_source(meta_model, may_be_pruned)  # a mix may have no zero
    if already_pruned:
        log.warning("%d layers of the source are 2:4 sparse, and stay so.", len(already_pruned))
    pruned |= already_pruned

    smoothed = set()
    if recipe.smoothed:
        smoothed = set(selector.select(recipe.smoothed, shapes))
    if recipe.schemes:  # smoothing scales cannot be folded into a layer that is copied unchanged
        smoothed &= schemes.keys() | pruned

    tasks = {}
    for name in dict.fromkeys([*shapes, *schemes]):
        scheme = schemes.get(name)
        if scheme or name in pruned or name in smoothed:
            tasks[name] = Task(
                shape=_shape_of(meta_model, name),
                scheme=scheme,
                sparse=name in pruned,
                smoothed=name in smoothed,
                input_quantizer=_activation_quantizer(scheme) if scheme else None,
            )
    warn_of_unreached(meta_model, tasks)
    if not tasks and not recipe.method.kv_cache_scales:
        raise InputError("No layer is left to quantize. Check the targets, what is ignored, and the group size.")
    _check_custom_experts(meta_model, tasks)
    return Layers(meta_model, request, tasks)


def _check_kv_cache_scales(meta_model: MetaModel) -> None:
    spec = meta_model.spec
    attentions = [attention for block in spec.blocks for attention in block.attentions]
    if spec.general_reason:
        raise InputError(f"KV cache scales are not supported for a model on the general path: {spec.general_reason}.")
    if not attentions or any(attention.mla for attention in attentions):
        raise InputError("KV cache scales are not supported for this model's kind of attention.")
    if any(len(block.attentions) > 1 for block in spec.blocks):
        raise InputError("KV cache scales are not supported for blocks with several attention modules.")


def _shapes_in_blocks(meta_model: MetaModel, ignored: set[str]) -> Shapes:
    shapes = {}
    for index, block_name in enumerate(meta_model.block_names):
        for local_name, _ in meta_model.linears(index):
            name = f"{block_name}.{local_name}"
            if name not in ignored:
                shapes[name] = _shape_of(meta_model, name)
    narrow = _narrow_layers(shapes)
    if narrow:
        log.info("%d layers with few outputs, such as %s, stay in float.", len(narrow), min(narrow))
    return {name: shape for name, shape in shapes.items() if name not in narrow}


def _narrow_layers(shapes: Shapes) -> set[str]:
    """Such layers, like a gated delta net's in_proj_a, compute gates. They are tiny, and fill no kernel's tile.

    Layers that engines fuse count as one, since they must share a scheme. A gate beside q_proj may be fused with it.
    """
    shapes = {name: shape for name, shape in shapes.items() if ".experts." not in name}
    fused_rows = Counter[str]()
    for name, (rows, _) in shapes.items():
        fused_rows[fused_set(name)] += rows
    narrow = set()
    for name, (_, columns) in shapes.items():
        is_beside_queries = fused_set(f"{name.rpartition('.')[0]}.q_proj") in fused_rows
        if fused_rows[fused_set(name)] <= min(_TILE_ROWS, columns // _NARROW_RATIO) and not is_beside_queries:
            narrow.add(name)
    return narrow


def _assign_schemes(
    meta_model: MetaModel, request: Request, selector: Selector, shapes: Shapes, ignored: set[str]
) -> dict[str, Scheme]:
    selections = [selection for selection, _ in request.recipe.schemes]
    assigned_names = selector.assign(selections, shapes)
    schemes: dict[str, Scheme] = {}
    for (selection, scheme), names in zip(request.recipe.schemes, assigned_names, strict=True):
        scheme = _with_scale_dtype(scheme, meta_model, request)
        scheme = _with_group_size(scheme, {name: shapes[name] for name in names}, request)
        selected = dict.fromkeys(names, scheme)
        selected |= _schemes_outside_blocks(meta_model, request, selector, selection, scheme)
        selected = {name: scheme for name, scheme in selected.items() if name not in ignored}
        schemes = _without_indivisible(selected, meta_model) | schemes  # an earlier scheme takes precedence
    return schemes


def _assign_gguf_types(
    meta_model: MetaModel, request: Request, selector: Selector, shapes: Shapes, ignored: set[str]
) -> dict[str, Scheme]:
    """llama.cpp quantizes the embedding and the output layer too. Outside a mix they get 8 bits."""
    from snugfit.compression.gguf_types import LayerTypes  # other runs do not load the gguf package

    types = LayerTypes(language_model_of(meta_model))
    ends = [name for name in types.vocabulary_layers if name not in ignored]
    if request.mix:
        return dict(types.in_mix(request.mix, [*shapes, *ends], coarse_ends=request.quantize_embedding))
    selection, scheme = request.recipe.schemes[0]
    main_type = gguf_scheme(scheme).type_name
    schemes = types.in_mix(main_type if request.quantize_embedding else "Q8_0", ends, coarse_ends=True)
    for name in selector.select(selection, shapes):
        if nearest := types.nearest(name, main_type):
            schemes[name] = nearest
    return dict(schemes)


def _with_scale_dtype(scheme: Scheme, meta_model: MetaModel, request: Request) -> Scheme:
    """Engines cast scales to the model's dtype, so a finer one would not survive loading."""
    default_dtype = "F32" if request.format == "fp8" else meta_model.catalog.model_dtype
    required_dtype = SCALE_DTYPES.get(scheme.kind) or request.target.scale_dtype
    return replace(scheme, scale_dtype=required_dtype or default_dtype)


def _with_group_size(scheme: Scheme, shapes: Shapes, request: Request) -> Scheme:
    """The scheme in groups that divide these layers' rows, which may be smaller than those asked for."""
    row_lengths = [request.columns_per_rank(name, columns) for name, (_, columns) in shapes.items()]
    result = with_dividing_groups(scheme, row_lengths, request.target.group_sizes or ENGINE_GROUP_SIZES)
    asked_size = scheme.group_size
    size = result.group_size
    if not asked_size or not size:
        return result

    is_sharded = request.tensor_parallel_size > 1
    indivisible_length = next((length for length in row_lengths if length % asked_size), 0)
    rows = f"rows of {indivisible_length}"
    if is_sharded:
        rows += " on a rank"
    if size != asked_size:
        log.warning("Groups of %d do not divide %s, so groups of %d are used.", asked_size, rows, size)
    if is_sharded and any(length % size for length in row_lengths):
        log.warning("No group size suits %s. snugfit shards them unevenly, and vLLM will refuse.", rows)
    return result


def _schemes_outside_blocks(
    meta_model: MetaModel, request: Request, selector: Selector, selection: Selection, scheme: Scheme
) -> dict[str, Scheme]:
    """The embedding, the head and the vision encoder stay in float, unless a flag or a target names them."""
    embedding = meta_model.embedding_name
    head = meta_model.head_name
    is_tied = meta_model.entries[f"{embedding}.weight"] == meta_model.entries[f"{head}.weight"]
    explicit = replace(selection, targets=tuple(target for target in selection.targets if target != "Linear"))

    vocab_layers = set(selector.select(explicit, [embedding, head]))
    if vocab_layers and is_tied:
        vocab_layers = {embedding}
    if request.quantize_embedding:
        vocab_layers.add(embedding)
    if embedding in vocab_layers and not request.is_repacked:
        log.warning("transformers does not load a quantized embedding.")
    vision_layers = _vision_layers(meta_model, request, selector, selection, explicit)

    weight_only = replace(scheme, activations=None, activation_config=None)
    schemes = dict.fromkeys(sorted(vocab_layers) + vision_layers, weight_only)
    if request.is_repacked:
        vocab_scheme = weight_only if request.quantize_embedding else replace(weight_only, bits=8)
        schemes |= dict.fromkeys([embedding] if is_tied else [embedding, head], vocab_scheme)
    return schemes


def _vision_layers(
    meta_model: MetaModel, request: Request, selector: Selector, selection: Selection, explicit: Selection
) -> list[str]:
    """The vision encoder's layers that are quantized. `explicit` is `selection` without the target `Linear`."""
    spec = meta_model.spec
    names = [name for name in linear_names(meta_model.model) if spec.is_vision(name) and not spec.is_audio(name)]
    if not request.quantize_vision:
        targeted = selector.select(explicit, names)
        if targeted:
            log.warning(
                "The targets include %s. The vision encoder stays in float without --quantize-vision.", targeted[0]
            )
        return []
    if not meta_model.takes_images:
        raise InputError(f"--quantize-vision: snugfit does not run a vision encoder of {meta_model.checkpoint.folder}.")
    return selector.select(selection, names)


def _without_indivisible(schemes: dict[str, Scheme], meta_model: MetaModel) -> dict[str, Scheme]:
    """Drops the layers whose rows are not whole groups, because engines quantize activations in whole groups.

    The number of rows does not matter: a column's last FP8 block may be partial.
    """
    divisible = {}
    indivisible = []
    for name, scheme in schemes.items():
        _, columns = _shape_of(meta_model, name)
        if columns % (scheme.group_size or 1) == 0:
            divisible[name] = scheme
        else:
            indivisible.append(name)
    if indivisible:
        example = indivisible[0]
        scheme = schemes[example]
        _, columns = _shape_of(meta_model, example)
        message = (
            f"{len(indivisible)} layers, such as {example}, stay in float: "
            f"groups of {scheme.group_size} do not divide rows of {columns}."
        )
        if has_free_groups(scheme) and scheme.kind == "int":
            message += " --group-size -1 would."
        log.warning(message)
    return divisible


def _pruned_in_source(meta_model: MetaModel, names: list[str]) -> set[str]:
    """Those of these layers that are 2:4 sparse already."""
    if meta_model.checkpoint.is_described:  # there are no weights to read
        return set()

    def is_sparse(name: str) -> bool:
        entry = meta_model.entries[f"{name}.weight"]
        rows = range(min(_SAMPLED_ROWS, entry.shape[0]))
        columns = range(entry.shape[1])
        return is_pruned(read_slice(meta_model.checkpoint, entry, rows, columns).dequantize())

    # One layer of each kind is enough to tell a dense model, which saves reading the rest.
    one_of_each_kind = {name.rpartition(".")[2]: name for name in names}
    if not any(is_sparse(name) for name in one_of_each_kind.values()):
        return set()
    return {name for name in names if is_sparse(name)}


def _check_custom_experts(meta_model: MetaModel, tasks: dict[str, Task]) -> None:
    """Experts that the model's custom code runs cannot be calibrated."""
    custom_experts = []
    for name in tasks:
        parent = name.rpartition(".")[0]
        if ".experts." in name and not isinstance(meta_model.model.get_submodule(parent), Expert):
            custom_experts.append(name)
    if any(tasks[name].has_static_scale for name in custom_experts):
        raise InputError(f"{custom_experts[0]} is run by the model's own code, so its static scale cannot be measured.")
    if custom_experts:
        log.warning("Experts that the model's own code runs are not calibrated, but rounded to nearest.")


@cache
def _activation_quantizer(scheme: Scheme) -> ActivationQuantizer | None:
    arguments = activation_arguments(scheme, Entry("", (), ()))
    return ActivationQuantizer.from_config(arguments) if arguments else None


def _shape_of(meta_model: MetaModel, name: str) -> tuple[int, int]:
    rows, columns = meta_model.entries[f"{name}.weight"].shape
    return rows, columns
