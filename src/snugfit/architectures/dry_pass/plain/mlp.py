"""The MLPs and MoEs that have a fused kernel. Each form that a block's modules allow comes with its output."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, product
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear, silu

from snugfit.architectures.dry_pass.plain.modules import TOLERANCE, BlockModules, inside
from snugfit.architectures.dry_pass.trace import is_close
from snugfit.architectures.plain_spec import MLPSpec, PlainMoESpec
from snugfit.architectures.spec import MoESpec
from snugfit.formats.layouts.names import is_router

_ACTIVATION_TOLERANCE = 1e-5


def dense_mlps(modules: BlockModules, layers: list[str], x: Tensor) -> Iterator[tuple[MLPSpec, Tensor]]:
    if len(layers) not in (2, 3) or not modules.are_linear(layers):
        return
    spec = MLPSpec(tuple(layers[:-1]), layers[-1])
    yield spec, _mlp(modules, spec, x)
    if any(_is_gelu_with_tanh(module) for module in modules.block.modules()):
        spec = replace(spec, is_gelu=True)
        yield spec, _mlp(modules, spec, x)


def moes(modules: BlockModules, moe: MoESpec, layers: list[str], x: Tensor) -> Iterator[tuple[PlainMoESpec, Tensor]]:
    guess = _guess_modules(modules, moe, layers)
    if guess is None:
        return
    shared_output = torch.zeros_like(x)
    if guess.shared:
        shared_output = _mlp(modules, guess.shared, x)
    if guess.shared_gate:
        shared_output = shared_output * modules[guess.shared_gate](x).sigmoid()
    # The routing is compared by itself, since a shared expert's output may dwarf what it changes.
    _, *routing = modules.calls[moe.name].arguments.values()
    if len(routing) != 2:
        return
    for is_sigmoid, renormalizes in product((False, True), (True, False)):
        spec = replace(guess, is_sigmoid=is_sigmoid, renormalizes=renormalizes)
        expected = _route(modules, spec, moe.top_k, x[0])
        if is_close(_weight_of_each_expert(moe, *routing), _weight_of_each_expert(moe, *expected), TOLERANCE):
            yield spec, modules[moe.name](x[0], *expected)[None] + shared_output


def _weight_of_each_expert(moe: MoESpec, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    return topk_weights.new_zeros(len(topk_ids), moe.num_experts).scatter(1, topk_ids.long(), topk_weights)


def _guess_modules(modules: BlockModules, moe: MoESpec, layers: list[str]) -> PlainMoESpec | None:
    parent = moe.name.rpartition(".")[0]
    if not moe.is_plain or not parent:  # a GPU's kernel calls one module that holds the router and the experts
        return None
    holders = {name.rpartition(".")[0] for name in layers} - {parent, ""}
    shared_layers = max((inside(holder, layers) for holder in sorted(holders)), key=len, default=[])
    if len(shared_layers) < 2:
        shared_layers = []
    others = [name for name in layers if name not in shared_layers]
    routers = [name for name in others if len(modules[name].weight) == moe.num_experts]
    gates = [name for name in others if name not in routers]
    if len(routers) != 1 or len(shared_layers) > 3 or not modules.are_linear([*shared_layers, *gates]):
        return None
    if gates and (len(gates) > 1 or not shared_layers or modules[gates[0]].weight.shape[0] != 1):
        return None
    if gates and (modules[gates[0]].bias is not None or not is_router(f".{gates[0]}.weight")):  # it must stay float
        return None

    (router,) = routers
    tensors = chain(modules[parent].named_parameters(parent), modules[parent].named_buffers(parent))
    biases = [name for name, tensor in tensors if tensor.shape == (moe.num_experts,)]
    owners = [modules[router], modules[parent]]
    groups = _setting(owners, "num_group", "n_group")
    return PlainMoESpec(
        router=router,
        renormalizes=True,
        is_sigmoid=False,
        choice_bias=biases[0] if biases else None,
        multiplier=float(_setting(owners, "routed_scaling_factor")),
        groups=groups,
        top_groups=min(groups, _setting(owners, "topk_group")),
        shared=MLPSpec(tuple(shared_layers[:-1]), shared_layers[-1]) if shared_layers else None,
        shared_gate=gates[0] if gates else None,
    )


def _setting(owners: list[nn.Module], *names: str) -> Any:
    values = [getattr(owner, name, None) for owner in owners for name in names]
    return next(filter(None, values), 1)


def _route(modules: BlockModules, spec: PlainMoESpec, top_k: int, x: Tensor) -> tuple[Tensor, Tensor]:
    logits = linear(x, modules[spec.router].weight)
    scores = logits.sigmoid() if spec.is_sigmoid else logits.softmax(-1)
    choice_scores = scores + attrgetter(spec.choice_bias)(modules.block) if spec.choice_bias else scores
    if spec.top_groups < spec.groups:
        by_group = choice_scores.unflatten(1, (spec.groups, -1))
        best_groups = by_group.topk(2).values.sum(-1).topk(spec.top_groups).indices
        is_excluded = torch.ones_like(by_group[..., 0], dtype=torch.bool).scatter(1, best_groups, False)
        choice_scores = by_group.masked_fill(is_excluded[..., None], -torch.inf).flatten(1)
    topk_ids = choice_scores.topk(top_k).indices
    topk_weights = scores.gather(1, topk_ids)
    if spec.renormalizes:
        topk_weights = topk_weights / topk_weights.sum(-1, keepdim=True)
    return topk_ids, topk_weights * spec.multiplier


def _mlp(modules: BlockModules, spec: MLPSpec, x: Tensor) -> Tensor:
    gate, up = modules.project(spec.gate_up, x).chunk(2, -1)
    gate = gelu(gate, approximate="tanh") if spec.is_gelu else silu(gate)
    return modules[spec.down](gate * up)


def _is_gelu_with_tanh(module: nn.Module) -> bool:
    """The exact GELU differs only on small inputs, of which the dry pass has few."""
    if type(module).__module__ not in ("transformers.activations", "torch.nn.modules.activation"):
        return False
    x = torch.linspace(-3, 3, 13, device="cpu")
    return is_close(module(x), gelu(x, approximate="tanh"), _ACTIVATION_TOLERANCE)
