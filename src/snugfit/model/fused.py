"""Replaces a plain block, or its experts, by the kernels' fused form, after checking that the two agree."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.architectures.experts import Experts, mlp_of
from snugfit.architectures.meta_model import MetaModel
from snugfit.kernels.interface import (
    AttentionParams,
    BatchMetadata,
    Block,
    KVCache,
    MoE,
    Norm,
    PlainBlock,
    RunExperts,
    Span,
    Stages,
)
from snugfit.model.attention import PagedSequences
from snugfit.model.devices import to_device
from snugfit.model.loader import Loader
from snugfit.model.rotary import RotaryEmbedding
from snugfit.utils.slow_path_log import SlowPathLog

_NORMS = ("input_layernorm", "self_attn.q_norm", "self_attn.k_norm", "post_attention_layernorm")
_EXPERT_STAGES = (("gate_proj", "up_proj"), ("down_proj",))
_PROBE_TOKENS = 5
_PROBE_SIZE = 2**-7  # small, so that 16 bits hold what the block adds to it
# The two round the same activations to int8, but a last-bit difference can flip a rounding.
_TOLERANCE = 0.03


class FusedBlock(nn.Module):
    def __init__(self, packed: Block, settings: AttentionParams) -> None:
        super().__init__()
        self.packed, self.settings = packed, settings

    def forward(
        self, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], sequences: PagedSequences, **_: Any
    ) -> Tensor:
        return self.packed(hidden, *position_embeddings, self.settings, sequences.cache, sequences.step)


class _Probe(PagedSequences):
    """Notes the settings that a block asks for, which no config states reliably."""

    settings: AttentionParams

    def attend(self, query: Tensor, key: Tensor, value: Tensor, settings: AttentionParams) -> Tensor:
        self.settings = settings
        return super().attend(query, key, value, settings)


def fuse_experts(block: nn.Module, index: int, loader: Loader, slow_paths: SlowPathLog) -> None:
    name = loader.meta_model.block_names[index]
    for experts in (module for module in block.modules() if isinstance(module, Experts)):
        stages = [[] if expert is None else _layers(expert, _EXPERT_STAGES) for expert in experts]
        if not any(stages):  # other ranks hold them all
            continue
        fused = loader.kernels.experts(stages, experts.one_by_one)
        if fused is None:
            slow_paths.report("Some experts run one by one: no fused kernel takes their weights.")
        elif _agrees(fused, experts, index, loader):
            experts.fused = fused
        else:
            slow_paths.report(f"The experts of {name} run one by one: the fused kernel gave another result.")


def _agrees(together: RunExperts, experts: Experts, seed: int, loader: Loader) -> bool:
    """Each token goes to two neighbours, so every expert is tried."""
    rng = torch.Generator().manual_seed(seed)
    count = len(experts)
    hidden = torch.randn(count, loader.meta_model.config.hidden_size, generator=rng, device="cpu")
    hidden = to_device(hidden, loader.device, loader.dtype)
    chosen = torch.tensor([[first, (first + 1) % count] for first in range(count)], device=loader.device)
    weights = torch.tensor([[0.75, 0.25]] * count, dtype=loader.dtype, device=loader.device)
    expected = experts.one_by_one(hidden, chosen, weights).float()
    errors = (together(hidden, chosen, weights) - expected).norm(dim=-1)
    # A NaN on both sides is the model's, and is named when it runs.
    is_close = errors <= _TOLERANCE * expected.norm(dim=-1)
    return bool((is_close | ~expected.isfinite().all(dim=-1)).all())


def fuse(
    block: Any, index: int, loader: Loader, rotary: RotaryEmbedding, cache: KVCache, slow_paths: SlowPathLog
) -> nn.Module:
    """The fused block, or `block` itself where that cannot be had."""
    meta_model, kernels = loader.meta_model, loader.kernels
    plain = _plain(block, meta_model)
    packed = kernels.block(plain)
    if not packed:
        slow_paths.report("Some blocks run unfused: no fused kernel takes their weights as they are stored.")
        return block

    shape, rng = (1, _PROBE_TOKENS, meta_model.config.hidden_size), torch.Generator().manual_seed(index)
    hidden = to_device(torch.randn(shape, generator=rng, device="cpu") * _PROBE_SIZE, loader.device, loader.dtype)
    probe = _Probe(kernels, cache, BatchMetadata([span := Span(0, _PROBE_TOKENS, [0])], loader.device))
    angles = to_device(rotary.cos_sin([(span, _PROBE_TOKENS)], None), loader.device, loader.dtype)
    with _experts_one_by_one(block):
        expected = block(hidden, position_embeddings=angles, sequences=probe).float()
    fused = FusedBlock(packed, probe.settings)
    actual = fused(hidden.clone(), position_embeddings=angles, sequences=probe)
    errors = (actual - expected).norm(dim=-1) / (expected - hidden).norm(dim=-1)
    # One token may sit between two experts.
    if errors.sort().values[0, -2 if isinstance(plain.mlp, MoE) else -1] <= _TOLERANCE:
        return fused
    slow_paths.report(f"{meta_model.block_names[index]} runs unfused: the fused block gave another result.")
    return block


@contextmanager
def _experts_one_by_one(block: nn.Module) -> Iterator[None]:
    """The fused block has the same kernel for its experts, which cannot be its own judge."""
    with ExitStack() as exit_stack:
        for experts in (module for module in block.modules() if isinstance(module, Experts)):
            exit_stack.callback(setattr, experts, "fused", experts.fused)
            experts.fused = None
        yield


def _plain(block: Any, meta_model: MetaModel) -> PlainBlock:
    modules, stages = dict(block.named_modules()), meta_model.family.stages
    norms: list[Any] = [Norm(modules[n].weight, modules[n].variance_epsilon) if n in modules else None for n in _NORMS]
    module = mlp_of(block)
    mlp: Stages | MoE
    if hasattr(module, "experts"):
        router = getattr(module, "gate", None) or module.router
        renormalizes = getattr(router, "norm_topk_prob", True)
        mlp = MoE(module, module.experts.fused, router.weight, router.top_k, renormalizes)
    else:
        mlp = _layers(block, stages[2:])
    return PlainBlock._make([*norms, _layers(block, stages[:2]), mlp, getattr(block, "residual_multiplier", 1.0)])


def _layers(root: nn.Module, stages: tuple[tuple[str, ...], ...]) -> Stages:
    """One that may be fetched to a GPU is taken where it lies."""
    return [[getattr(layer, "here", layer) for layer in map(root.get_submodule, stage)] for stage in stages]
