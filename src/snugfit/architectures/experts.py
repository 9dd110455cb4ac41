"""Experts as separate layers. transformers stacks them in one 3-D tensor, which cannot hold packed weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class Expert(nn.Module):
    def __init__(self, hidden: int, intermediate: int, activation: nn.Module) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden, intermediate, bias=False)
        self.up_proj = nn.Linear(hidden, intermediate, bias=False)
        self.down_proj = nn.Linear(intermediate, hidden, bias=False)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.intermediate(x))

    def intermediate(self, x: Tensor) -> Tensor:
        return self.activation(self.gate_proj(x)) * self.up_proj(x)


class Experts(nn.ModuleList):
    """Those that another rank holds are None."""

    fused: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None  # a kernel that runs them all

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`chosen` and `weights` are the router's, [tokens, top k]."""
        return (self.fused or self.one_by_one)(hidden, chosen, weights)

    def one_by_one(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        out = torch.zeros_like(hidden)
        for index in chosen.unique().tolist():
            if self[index] is None:
                continue
            tokens, places = torch.where(chosen == index)
            out.index_add_(0, tokens, (self[index](hidden[tokens]) * weights[tokens, places, None]).to(out.dtype))
        return out


def mlp_of(block: Any) -> Any:
    """Or the mixture in its place."""
    return getattr(block, "mlp", None) or block.block_sparse_moe


def separate_experts(model: nn.Module) -> None:
    stacked: dict[str, Any] = {name: module for name, module in model.named_modules() if name.endswith(".experts")}
    for name, module in stacked.items():
        shapes = {part: tuple(parameter.shape) for part, parameter in module.named_parameters()}
        if "down_proj" not in shapes:  # they are layers already
            continue
        count, hidden, inner = shapes["down_proj"]
        is_plain = not hasattr(module, "_apply_gate") or module._apply_gate.__name__ == "_default_apply_gate"
        if not is_plain or shapes != {"gate_up_proj": (count, 2 * inner, hidden), "down_proj": (count, hidden, inner)}:
            raise ValueError(f"{name} are not the usual gated experts")
        model.set_submodule(name, Experts(Expert(hidden, inner, module.act_fn) for _ in range(count)))
