"""MoE experts as separate layers. transformers stacks them in 3-D tensors, which cannot hold packed weights."""

import copy
import inspect
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_STACKED = ("gate_up_proj", "up_proj", "down_proj", "gate_up_proj_bias", "up_proj_bias", "down_proj_bias")
_MODULE_FIELDS = frozenset(vars(nn.Module()))


class Expert(nn.Module):
    def __init__(self, experts: "Experts", hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.activate = experts.activate
        self.input_names = ("gate_proj", "up_proj") if experts.has_gate else ("up_proj",)
        for name in self.input_names:
            self.add_module(name, nn.Linear(hidden_size, intermediate_size, bias=experts.has_bias))
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=experts.has_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.intermediate(x))

    def intermediate(self, x: Tensor) -> Tensor:
        return self.activate(*(getattr(self, name)(x) for name in self.input_names))


class Experts(nn.Module):
    """The experts of one block, as submodules that are named by their index. One that lies elsewhere is None.

    It takes over all that the stock module has besides its stacked weights, so that the stock gate and norm run on it.
    """

    fused: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None  # a kernel that runs them all
    # The flags of transformers' experts interface, which say how the stock module lays its weights out.
    has_gate = True
    has_bias = False
    has_post_expert_norm = False
    is_transposed = False
    is_concatenated = True  # gate's rows and then up's, and not interleaved

    def __init__(self, stock: Any, only: Container[int] | None = None) -> None:
        super().__init__()
        vars(self).update({key: value for key, value in vars(stock).items() if key not in _MODULE_FIELDS})
        for name, module in stock.named_children():
            self.add_module(name, module)
        for name, parameter in stock.named_parameters(recurse=False):
            if name not in _STACKED:
                self.register_parameter(name, parameter)
        for name, buffer in stock.named_buffers(recurse=False):
            self.register_buffer(name, buffer, persistent=name not in stock._non_persistent_buffers_set)
        self.stock_class = type(stock)
        self.has_custom_gate = _has_custom_gate(stock)

        self.num_experts, hidden_size, intermediate_size = stock.down_proj.shape
        if self.is_transposed:
            hidden_size, intermediate_size = intermediate_size, hidden_size
        self.expert_hidden_size = hidden_size  # less than the model's where the experts work on a latent
        with torch.device("meta"):
            for index in range(self.num_experts):
                is_built = only is None or index in only
                self.add_module(str(index), Expert(self, hidden_size, intermediate_size) if is_built else None)

    def __len__(self) -> int:
        return self.num_experts

    def __getitem__(self, index: int) -> Any:
        return self._modules[str(index)]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(self.num_experts))

    def keep_only(self, indices: Container[int]) -> None:
        """Drops the other experts, which another rank or device holds."""
        for index in range(self.num_experts):
            if index not in indices:
                self.register_module(str(index), None)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """The router's choices are [tokens, top k]."""
        run = self.fused or self.one_by_one
        return run(hidden_states, top_k_index, top_k_weights)

    def routing(self, *arguments: Tensor) -> tuple[Tensor, ...]:
        """From the arguments of a call: each token's input, and its experts and their weights as [tokens, top k]."""
        return arguments

    def as_output(self, sums: Tensor) -> Tensor:
        """What a call returns, from each token's weighted sum of its experts' outputs."""
        return sums

    def one_by_one(self, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        out = torch.zeros_like(hidden)
        for index in topk_ids.unique().tolist():
            if self._modules.get(str(index)) is None:
                continue
            tokens, slots = torch.where(topk_ids == index)
            weights = topk_weights[tokens, slots, None]
            out.index_add_(0, tokens, (self.output_of(index, hidden[tokens]) * weights).to(out.dtype))
        return out

    def output_of(self, index: int, x: Tensor) -> Tensor:
        """What one expert adds for these tokens, before the router's weight."""
        output = self[index](x)
        if not self.has_post_expert_norm:
            return output
        expert_ids = torch.full((len(x),), index, device=x.device)
        return self.stock_class._apply_post_expert_norm(self, output, expert_ids)

    def activate(self, *projections: Tensor) -> Tensor:
        """Takes the outputs of gate_proj and up_proj, or of up_proj alone."""
        activation: Any = getattr(self, "act_fn", None)
        if not self.has_gate:
            return activation(*projections)
        if not self.has_custom_gate:
            gate, up = projections
            return activation(gate) * up
        joined = torch.cat(projections, -1) if self.is_concatenated else torch.stack(projections, -1).flatten(-2)
        return self.stock_class._apply_gate(self, joined)


class DenselyRoutedExperts(Experts):
    """Each expert gets every token, already times its routing weight, which is mostly zero. Llama 4 does this."""

    is_transposed = True

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        """The input and the result are [experts * tokens, hidden size]."""
        rows = hidden_states.any(-1).nonzero()[:, 0]
        tokens = len(hidden_states) // self.num_experts
        topk_ids = rows[:, None] // tokens
        outputs = super().forward(hidden_states[rows], topk_ids, torch.ones_like(topk_ids, dtype=hidden_states.dtype))
        return torch.zeros_like(hidden_states).index_copy_(0, rows, outputs)

    def routing(self, *arguments: Tensor) -> tuple[Tensor, ...]:
        """It is right only where each token has one expert."""
        by_expert = arguments[0].unflatten(0, (self.num_experts, -1))
        topk_ids = by_expert.any(-1).int().argmax(0)[:, None]
        return by_expert.sum(0), topk_ids, torch.ones_like(topk_ids, dtype=by_expert.dtype)

    def as_output(self, sums: Tensor) -> Tensor:
        """The model adds up all the experts' rows, so the first expert's can hold the sums."""
        return nn.functional.pad(sums, (0, 0, 0, (self.num_experts - 1) * len(sums)))


def experts_class(module: Any) -> type[Experts] | None:
    """The class that can take this module's place, or None if it holds no stacked experts of a known layout."""
    down = module._parameters.get("down_proj")
    up = module._parameters.get("gate_up_proj", module._parameters.get("up_proj"))
    if down is None or up is None or down.ndim != 3:
        return None
    if hasattr(module, "has_gate"):  # it has transformers' experts interface
        return Experts if len(up) == len(down) else None
    num_experts, intermediate_size, hidden_size = down.shape
    takes_routing = len(inspect.signature(type(module).forward).parameters) > 2
    is_bare = len(list(module.parameters())) == 2 and hasattr(module, "act_fn")
    if is_bare and not takes_routing and up.shape == (num_experts, hidden_size, 2 * intermediate_size):
        return DenselyRoutedExperts if _computes_dense_experts(module) else None
    return None


def _computes_dense_experts(stock: Any) -> bool:
    """No interface says what such a module computes, so its code is run on two tiny experts."""
    values = torch.linspace(-9, 9, 48, device="cpu").sin()
    gate_up = values.view(2, 4, 6)
    down = values[:24].view(2, 3, 4)
    x = 20 * values[:16].view(2, 2, 4)
    small = copy.copy(stock)
    small._parameters = {"gate_up_proj": gate_up, "down_proj": down}
    small.hidden_size = 4
    gate, up = (x @ gate_up).chunk(2, -1)
    try:
        expected = (stock.act_fn(gate) * up) @ down
        return torch.allclose(type(stock).forward(small, x.flatten(0, 1)), expected.flatten(0, 1), atol=1e-3)
    except Exception:  # whatever its code meets, it is not of this kind
        return False


def has_plain_gate(stock: Any) -> bool:
    """Whether each expert is down(silu(gate(x)) * up(x)), and nothing more."""
    if _has_custom_gate(stock) or not getattr(stock, "has_gate", True):
        return False
    if getattr(stock, "has_bias", False) or getattr(stock, "has_post_expert_norm", False):
        return False
    x = torch.linspace(-100, 100, 401, device="cpu")
    return torch.allclose(stock.act_fn(x), nn.functional.silu(x))


def experts_in(block: nn.Module) -> list[Experts]:
    return [module for module in block.modules() if isinstance(module, Experts)]


def separate_experts(model: nn.Module, only: Container[int] | None = None) -> None:
    """Replaces each module of stacked experts by an `Experts` of the same dimensions, with `only` some if given."""
    for name, module in list(model.named_modules()):
        if replacement := experts_class(module):
            model.set_submodule(name, replacement(module, only).eval().requires_grad_(False))


def _has_custom_gate(stock: Any) -> bool:
    return hasattr(stock, "_apply_gate") and stock._apply_gate.__name__ != "_default_apply_gate"
