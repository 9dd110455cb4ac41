"""MoE experts as separate layers. transformers stacks them in one 3-D tensor, which cannot hold packed weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class Expert(nn.Module):
    def __init__(self, hidden_size: int, intermediate_size: int, activation: nn.Module) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=False)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.intermediate(x))

    def intermediate(self, x: Tensor) -> Tensor:
        return self.activation(self.gate_proj(x)) * self.up_proj(x)


class Experts(nn.ModuleList):
    """The experts of one block. An expert that another rank holds is None."""

    fused: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None  # a kernel that runs them all

    def forward(self, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """`topk_ids` and `topk_weights` come from the router, and are [tokens, top k]."""
        run = self.fused or self.one_by_one
        return run(hidden, topk_ids, topk_weights)

    def one_by_one(self, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        out = torch.zeros_like(hidden)
        for index in topk_ids.unique().tolist():
            expert = self[index]
            if expert is None:
                continue
            tokens, slots = torch.where(topk_ids == index)
            weights = topk_weights[tokens, slots, None]
            out.index_add_(0, tokens, (expert(hidden[tokens]) * weights).to(out.dtype))
        return out


def experts_in(block: nn.Module) -> list[Experts]:
    return [module for module in block.modules() if isinstance(module, Experts)]


def mlp_of(block: Any) -> Any:
    """Returns the block's MLP, or the MoE module that takes its place."""
    return getattr(block, "mlp", None) or block.block_sparse_moe


def separate_experts(model: nn.Module) -> None:
    """Replaces each module of stacked experts by an `Experts` of the same dimensions."""
    stacked: dict[str, Any] = {name: module for name, module in model.named_modules() if name.endswith(".experts")}
    for name, module in stacked.items():
        shapes = {part: tuple(parameter.shape) for part, parameter in module.named_parameters()}
        if "down_proj" not in shapes:  # they are separate layers already
            continue
        num_experts, hidden_size, intermediate_size = shapes["down_proj"]
        expected_shapes = {
            "gate_up_proj": (num_experts, 2 * intermediate_size, hidden_size),
            "down_proj": (num_experts, hidden_size, intermediate_size),
        }
        has_custom_gate = hasattr(module, "_apply_gate") and module._apply_gate.__name__ != "_default_apply_gate"
        if has_custom_gate or shapes != expected_shapes:
            raise ValueError(f"{name} are not standard gated experts")
        experts = Experts(Expert(hidden_size, intermediate_size, module.act_fn) for _ in range(num_experts))
        model.set_submodule(name, experts)
