"""Reads a model's tp_plan. Where keeping a layer's outputs sharded is not shown to be right, they are gathered."""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import Tensor, nn

from snugfit.architectures.attention import set_handler
from snugfit.architectures.dry_pass.caching import TOLERANCE
from snugfit.architectures.dry_pass.paged_attention import attend
from snugfit.architectures.dry_pass.trace import Call, is_close
from snugfit.architectures.linears import linear_names
from snugfit.architectures.spec import (
    COLWISE,
    COLWISE_GATHER_OUTPUT,
    ROWWISE,
    ROWWISE_SPLIT_INPUT,
    AttentionSpec,
    BlockSpec,
)
from snugfit.architectures.stubs import first_output

_REPLICATED = ("replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj")
_WITH_WHOLE_ACTIVATIONS = {COLWISE: COLWISE_GATHER_OUTPUT, ROWWISE: ROWWISE_SPLIT_INPUT}
_MAX_MLP_LAYERS = 3


def tp_styles(model: Any, block_name: str) -> tuple[tuple[str, str], ...]:
    """Only an MLP keeps its activations sharded here. `with_sharded_heads` adds attention."""
    block = model.get_submodule(block_name)
    by_parent: dict[str, dict[str, str]] = defaultdict(dict)
    for name, style in _planned_styles(model, block_name).items():
        by_parent[name.rpartition(".")[0]][name] = style

    styles = {}
    for parent, planned in by_parent.items():
        is_mlp = _is_mlp(block, parent, planned)
        for name, style in planned.items():
            styles[name] = style if is_mlp else _WITH_WHOLE_ACTIVATIONS.get(style, style)
    return tuple(styles.items())


def with_sharded_heads(model: Any, calls: list[Call], blocks: list[BlockSpec]) -> list[BlockSpec]:
    """Gives each rank only some heads of an attention module, if the module runs rightly on some heads."""
    result = []
    sharded_blocks = set()
    verdicts: dict[object, bool] = {}  # most blocks have the same attention
    for index, (call, block) in enumerate(zip(calls, blocks, strict=True)):
        styles = dict(block.tp_styles)
        planned = _planned_styles(model, call.name)
        for attention in block.attentions:
            inside = {name: style for name, style in planned.items() if name.startswith(f"{attention.name}.")}
            key = (attention, tuple(inside.items()), block.mixers)
            if attention.kv_source is not None:  # it must have the heads that it is given
                verdicts[key] = attention.kv_source in sharded_blocks
            elif key not in verdicts:
                verdicts[key] = _halves_add_up(model, call, block, attention, inside)
            if verdicts[key]:
                sharded_blocks.add(index)
                styles |= inside
        result.append(replace(block, tp_styles=tuple(styles.items())))
    return result


def _planned_styles(model: Any, block_name: str) -> dict[str, str]:
    plan = getattr(model, "tp_plan", None) or {}
    styles = {}
    for name in linear_names(model.get_submodule(block_name)):
        matching = [style for pattern, style in plan.items() if fnmatchcase(f"{block_name}.{name}", pattern)]
        if matching and matching[0] not in _REPLICATED:
            styles[name] = matching[0]
    return styles


def _is_mlp(block: Any, parent: str, styles: dict[str, str]) -> bool:
    """Whether the module has only layers into and out of one size, so that any slice of that size runs alone."""
    sizes = set()
    for name, style in styles.items():
        layer = block.get_submodule(name)
        sizes.add(layer.out_features if style == COLWISE else layer.in_features)
    in_layers = {parameter for name in styles for parameter in block.get_submodule(name).parameters()}
    others = [parameter for parameter in block.get_submodule(parent).parameters() if parameter not in in_layers]
    has_only_scalars = all(parameter.numel() == 1 for parameter in others)
    is_pair = set(styles.values()) == {COLWISE, ROWWISE} and len(styles) <= _MAX_MLP_LAYERS
    return is_pair and len(sizes) == 1 and has_only_scalars


def _halves_add_up(model: Any, call: Call, block: BlockSpec, attention: AttentionSpec, styles: dict[str, str]) -> bool:
    """Runs the module on some of its heads and then on the others, as two ranks would."""
    is_in_mixer = any(f"{attention.name}.".startswith(f"{mixer.name}.") and mixer.has_state for mixer in block.mixers)
    if set(styles.values()) != {COLWISE, ROWWISE} or attention.num_heads < 2 or attention.has_sinks or is_in_mixer:
        return False
    name = f"{call.name}.{attention.name}"
    module = model.get_submodule(name)
    inner = next(inner for inner in call.walk() if inner.name == name)
    set_handler(module, lambda query, key, value, *_, **__: attend(attention, query, key, value, sinks=None))
    queries_per_kv = attention.num_heads // attention.num_kv_heads
    border = queries_per_kv if attention.num_kv_heads > 1 else 1

    def run(heads: range) -> Tensor:
        with ExitStack() as hooks:
            for layer_name, style in styles.items():
                layer = model.get_submodule(f"{call.name}.{layer_name}")
                if style == COLWISE:
                    hooks.enter_context(layer.register_forward_hook(partial(_keep_heads, attention, heads)))
                else:
                    hooks.enter_context(layer.register_forward_pre_hook(partial(_pad_heads, attention, heads)))
            return first_output(type(module).forward(module, *inner.args, **inner.kwargs))

    rowwise = [model.get_submodule(f"{call.name}.{layer}") for layer, style in styles.items() if style == ROWWISE]
    biases = sum(layer.bias for layer in rowwise if layer.bias is not None)
    try:
        total = run(range(border)) + run(range(border, attention.num_heads)) - biases
        return is_close(total, run(range(attention.num_heads)), TOLERANCE)
    except Exception:  # its code counts on having all the heads
        return False


def _keep_heads(attention: AttentionSpec, heads: range, layer: nn.Module, args: Any, output: Tensor) -> Tensor:
    count = attention.num_heads
    if attention.is_kv_projection(output.shape[-1]):
        queries_per_kv = count // attention.num_kv_heads
        heads = range(heads.start // queries_per_kv, (heads.stop - 1) // queries_per_kv + 1)
        count = attention.num_kv_heads
    return output.unflatten(-1, (count, -1))[..., heads.start : heads.stop, :].flatten(-2).contiguous()


def _pad_heads(attention: AttentionSpec, heads: range, layer: Any, args: Any) -> Tensor:
    size = layer.in_features // attention.num_heads
    return nn.functional.pad(args[0], (heads.start * size, (attention.num_heads - heads.stop) * size))
