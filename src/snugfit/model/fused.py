"""Replaces a plain block, or its experts, by the kernels' fused form, after checking that the two agree."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.kernels.interface import (
    AttentionSettings,
    Block,
    Kernels,
    LayerCache,
    Mixture,
    Norm,
    PlainBlock,
    Span,
    Stages,
    Step,
)
from snugfit.model.attention import PagedSequences
from snugfit.model.devices import moved
from snugfit.model.experts import Experts, mlp_of
from snugfit.model.loader import Loader
from snugfit.model.rotary import Rotary
from snugfit.model.skeleton import Skeleton

log = logging.getLogger(__name__)

_NORMS = ("input_layernorm", "self_attn.q_norm", "self_attn.k_norm", "post_attention_layernorm")
_EXPERT_STAGES = (("gate_proj", "up_proj"), ("down_proj",))
_PROBE_TOKENS = 5
_PROBE_SIZE = 2**-7  # small, so that 16 bits hold what the block adds to it
# The two round the same activations to int8, but a last-bit difference can flip a rounding.
_TOLERANCE = 0.03


class FusedBlock(nn.Module):
    def __init__(self, packed: Block, settings: AttentionSettings) -> None:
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


def fuse_experts(block: nn.Module, skeleton: Skeleton, kernels: Kernels) -> None:
    for experts in (module for module in block.modules() if isinstance(module, Experts)):
        if skeleton.config.hidden_act == "silu":
            stages = [[] if expert is None else _layers(expert, _EXPERT_STAGES) for expert in experts]
            experts.together = kernels.experts(stages, experts.one_by_one)


def fuse(block: Any, index: int, loader: Loader, rotary: Rotary, cache: LayerCache) -> nn.Module:
    """The fused block, or `block` itself where it has another shape."""
    skeleton, kernels = loader.skeleton, loader.kernels
    if not skeleton.family.plain_block or skeleton.config.hidden_act != "silu":
        return block
    if not (packed := kernels.block(plain := _plain(block, skeleton))):
        return block

    shape, chance = (1, _PROBE_TOKENS, skeleton.config.hidden_size), torch.Generator().manual_seed(index)
    hidden = moved(torch.randn(shape, generator=chance, device="cpu") * _PROBE_SIZE, loader.device, loader.dtype)
    probe = _Probe(kernels, cache, Step([span := Span(0, _PROBE_TOKENS, [0])], loader.device))
    angles = moved(rotary.angles([(span, _PROBE_TOKENS)], None), loader.device, loader.dtype)
    expected = block(hidden, position_embeddings=angles, sequences=probe).float()
    fused = FusedBlock(packed, probe.settings)
    actual = fused(hidden.clone(), position_embeddings=angles, sequences=probe)
    errors = (actual - expected).norm(dim=-1) / (expected - hidden).norm(dim=-1)
    # One token may sit between two experts.
    if errors.sort().values[0, -2 if isinstance(plain.mlp, Mixture) else -1] <= _TOLERANCE:
        return fused
    log.warning("%s runs unfused and slower: the fused block gave another result.", skeleton.block_names[index])
    return block


def _plain(block: Any, skeleton: Skeleton) -> PlainBlock:
    modules, stages = dict(block.named_modules()), skeleton.family.stages
    norms: list[Any] = [Norm(modules[n].weight, modules[n].variance_epsilon) if n in modules else None for n in _NORMS]
    module = mlp_of(block)
    mlp: Stages | Mixture
    if hasattr(module, "experts"):
        router = getattr(module, "gate", None) or module.router
        renormalizes = getattr(router, "norm_topk_prob", True)
        mlp = Mixture(module, module.experts.together, router.weight, router.top_k, renormalizes)
    else:
        mlp = _layers(block, stages[2:])
    return PlainBlock._make([*norms, _layers(block, stages[:2]), mlp, getattr(block, "residual_multiplier", 1.0)])


def _layers(root: nn.Module, stages: tuple[tuple[str, ...], ...]) -> Stages:
    """One that may be fetched to a GPU is taken where it lies."""
    return [[getattr(layer, "here", layer) for layer in map(root.get_submodule, stage)] for stage in stages]
