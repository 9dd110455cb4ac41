"""Which of a model's modules are the linear layers that can be quantized and packed."""

import copy
import inspect
from collections import Counter

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from snugfit.architectures.experts import Experts, experts_class
from snugfit.formats.layouts.names import is_router


class TransposedLinear(nn.Linear):
    """Takes the place of a Conv1D. Checkpoints hold its weight as [inputs, outputs], unless it is quantized."""


def replace_conv1d(model: nn.Module) -> None:
    """transformers' Conv1D, as in GPT-2, is a linear layer with a transposed weight."""
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if type(module).forward is Conv1D.forward:
            weight = module.get_parameter("weight")
            in_features, out_features = weight.shape
            model.set_submodule(name, TransposedLinear(in_features, out_features, device="meta", dtype=weight.dtype))


def transposed_weights(model: nn.Module) -> set[str]:
    modules = model.named_modules(remove_duplicate=False)
    return {f"{name}.weight" for name, module in modules if isinstance(module, TransposedLinear)}


def linear_names(root: nn.Module) -> list[str]:
    """Leaves out MoE routers. They are small, and rounding them would send tokens to other experts."""
    modules = dict(root.named_modules())
    num_experts = Counter[str]()  # by the name of the module that holds them
    for name, module in modules.items():
        if isinstance(module, Experts):
            num_experts[name.rpartition(".")[0]] = len(module)
        elif experts_class(module):
            num_experts[name.rpartition(".")[0]] = len(module.get_parameter("down_proj"))

    names = []
    for name, module in modules.items():
        if not isinstance(module, nn.Linear) or not is_plain_linear(module) or is_router(f".{name}.weight"):
            continue
        parent = name.rpartition(".")[0]
        grandparent = parent.rpartition(".")[0]
        is_alone = sum(isinstance(child, nn.Linear) for child in modules[parent].children()) == 1
        if module.out_features == num_experts[parent] or (is_alone and module.out_features == num_experts[grandparent]):
            continue
        names.append(name)
    return names


def is_plain_linear(layer: nn.Linear) -> bool:
    """A subclass may compute something else, such as a routing or a product for each group of heads."""
    if type(layer).forward is nn.Linear.forward:
        return True
    if len(inspect.signature(layer.forward).parameters) > 1:
        return False
    small = copy.copy(layer)
    weight = torch.linspace(-3, 4, 6, device="cpu").view(2, 3)
    small._parameters = {"weight": nn.Parameter(weight, requires_grad=False), "bias": None}
    x = 100 * weight[None]
    try:
        return torch.allclose(small.forward(x), x @ weight.T)
    except Exception:  # whatever its code meets, it is no plain product
        return False
