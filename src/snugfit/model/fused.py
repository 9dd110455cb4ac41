"""Replaces a plain block, or its experts, by one native call, after checking that the two agree."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.kernels.cpu import CpuKernels, PackedBlock, PackedExperts, PackedLinear, Router
from snugfit.kernels.interface import AttentionSettings, LayerCache, Span, Step
from snugfit.model.attention import PagedSequences
from snugfit.model.devices import moved
from snugfit.model.experts import Experts
from snugfit.model.rotary import Rotary
from snugfit.model.skeleton import Skeleton

log = logging.getLogger(__name__)

_NORMS = ("input_layernorm", "self_attn.q_norm", "self_attn.k_norm", "post_attention_layernorm")
_EXPERT_STAGES = (("gate_proj", "up_proj"), ("down_proj",))
_PROBE_TOKENS = 5
# The two round the same activations to int8, but a last-bit difference can flip a rounding.
_TOLERANCE = 0.03


class FusedBlock(nn.Module):
    def __init__(self, packed: PackedBlock, settings: AttentionSettings) -> None:
        super().__init__()
        self.packed, self.settings = packed, settings

    def forward(
        self, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], sequences: PagedSequences, **_: Any
    ) -> Tensor:
        return self.packed(hidden, *position_embeddings, self.settings, sequences.cache, sequences.step)


class _Probe(PagedSequences):
    """Notes the settings that a block asks for, which no config states reliably."""

    settings: AttentionSettings

    def attend(self, query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings) -> Tensor:
        self.settings = settings
        return super().attend(query, key, value, settings)


def fuse_experts(block: nn.Module, skeleton: Skeleton, kernels: Any) -> None:
    for experts in (module for module in block.modules() if isinstance(module, Experts)):
        if kernels.name == "triton":
            from snugfit.kernels.gpu.kernels import experts_together

            experts.together = experts_together(kernels, list(experts), experts.one_by_one)
        elif isinstance(kernels, CpuKernels) and skeleton.config.hidden_act == "silu":
            stages = [[[], []] if expert is None else _packed(expert, _EXPERT_STAGES) for expert in experts]
            experts.together = PackedExperts(kernels, stages) if all(stages) else None


def fuse(
    block: Any, index: int, skeleton: Skeleton, kernels: CpuKernels, rotary: Rotary, cache: LayerCache
) -> nn.Module:
    """The fused block, or `block` itself where it has another shape."""
    if not skeleton.family.plain_block or skeleton.config.hidden_act != "silu":
        return block
    attention, (mlp, router) = _packed(block, skeleton.family.stages[:2]), _mlp(block, skeleton, kernels)
    if not (attention and isinstance(mlp, PackedExperts)):
        return block

    hidden = torch.randn(
        1, _PROBE_TOKENS, skeleton.config.hidden_size, generator=torch.Generator().manual_seed(index), device="cpu"
    )
    step = Step([Span(0, _PROBE_TOKENS, [0])], hidden.device)
    probe = _Probe(kernels, cache, step)
    angles = moved(rotary.angles([(step.spans[0], _PROBE_TOKENS)], None), hidden.device, hidden.dtype)
    arguments = {"position_embeddings": angles, "sequences": probe}
    expected = block(hidden, **arguments)

    modules = dict(block.named_modules())
    norms = [(modules[name].weight, modules[name].variance_epsilon) if name in modules else None for name in _NORMS]
    packed = PackedBlock(kernels, norms, attention, mlp, router, getattr(block, "residual_multiplier", 1.0))
    fused = FusedBlock(packed, probe.settings)
    errors = (fused(hidden.clone(), **arguments) - expected).norm(dim=-1) / (expected - hidden).norm(dim=-1)
    if errors.sort().values[0, -2 if router else -1] <= _TOLERANCE:  # one token may sit between two experts
        return fused
    log.warning("%s runs unfused and slower: the fused block gave another result.", skeleton.block_names[index])
    return block


def _mlp(block: Any, skeleton: Skeleton, kernels: CpuKernels) -> tuple[object, Router | None]:
    mlp = getattr(block, "mlp", None) or block.block_sparse_moe
    if not hasattr(mlp, "experts"):
        stages = _packed(block, skeleton.family.stages[2:])
        return stages and PackedExperts(kernels, [stages]), None
    router = getattr(mlp, "gate", None) or mlp.router
    return mlp.experts.together, Router(router.weight, router.top_k, getattr(router, "norm_topk_prob", True))


def _packed(root: nn.Module, stages: tuple[tuple[str, ...], ...]) -> list[list[PackedLinear]]:
    """None of them, unless all are."""
    layers: list[list[Any]] = [[root.get_submodule(name) for name in stage] for stage in stages]
    layers = [[getattr(layer, "here", layer) for layer in stage] for stage in layers]
    return layers if all(isinstance(layer, PackedLinear) for stage in layers for layer in stage) else []
