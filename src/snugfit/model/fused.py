"""Replaces a plain block, or its experts, by the kernels' fused form, after checking that the two agree."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.architectures.experts import Experts, experts_in, mlp_of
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

_EXPERT_STAGES = (("gate_proj", "up_proj"), ("down_proj",))
_PROBE_TOKENS = 5
_PROBE_SCALE = 2**-7  # the input is small, so that 16 bits hold what the block adds to it
# Both forms round the same activations to int8, but a last-bit difference can flip a rounding.
_TOLERANCE = 0.03


class FusedBlock(nn.Module):
    """A fused kernel for a whole block, called as transformers' block is."""

    def __init__(self, kernel: Block, params: AttentionParams) -> None:
        super().__init__()
        self.kernel = kernel
        self.params = params

    def forward(
        self, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], sequences: PagedSequences, **_: Any
    ) -> Tensor:
        cos, sin = position_embeddings
        return self.kernel(hidden, cos, sin, self.params, sequences.cache, sequences.metadata)


class _Probe(PagedSequences):
    """Records the attention parameters that a block asks for, which no config states reliably."""

    params: AttentionParams

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        self.params = params
        return super().attend(query, key, value, params)


def fuse_experts(block: nn.Module, index: int, loader: Loader, slow_paths: SlowPathLog) -> None:
    """Gives the block's experts a fused kernel, if one takes their weights and gives the same result."""
    name = loader.meta_model.block_names[index]
    for experts in experts_in(block):
        stages = [[] if expert is None else _stage_layers(expert, _EXPERT_STAGES) for expert in experts]
        if not any(stages):  # other ranks hold them all
            continue
        fused = loader.kernels.experts(stages, experts.one_by_one)
        if fused is None:
            slow_paths.report("Some experts run one by one: no fused kernel takes their weights.")
        elif _experts_agree(fused, experts, loader, seed=index):
            experts.fused = fused
        else:
            slow_paths.report(f"The experts of {name} run one by one: the fused kernel gave another result.")


def _experts_agree(fused: RunExperts, experts: Experts, loader: Loader, seed: int) -> bool:
    """Routes token i to experts i and i + 1, so that every expert is tried."""
    rng = torch.Generator().manual_seed(seed)
    count = len(experts)
    hidden = torch.randn(count, loader.meta_model.config.hidden_size, generator=rng, device="cpu")
    hidden = to_device(hidden, loader.device, loader.dtype)
    topk_ids = torch.tensor([[i, (i + 1) % count] for i in range(count)], device=loader.device)
    topk_weights = torch.tensor([[0.75, 0.25]] * count, dtype=loader.dtype, device=loader.device)
    expected = experts.one_by_one(hidden, topk_ids, topk_weights).float()
    errors = (fused(hidden, topk_ids, topk_weights) - expected).norm(dim=-1)
    is_close = errors <= _TOLERANCE * expected.norm(dim=-1)
    # A NaN in the reference is the model's fault and not the kernel's. It is reported when the model runs.
    is_model_fault = ~expected.isfinite().all(dim=-1)
    return bool((is_close | is_model_fault).all())


def fuse(
    block: Any, index: int, loader: Loader, rotary: RotaryEmbedding, cache: KVCache, slow_paths: SlowPathLog
) -> nn.Module:
    """Returns the fused block. Returns `block` itself if no kernel takes it, or if the two disagree on random input."""
    meta_model = loader.meta_model
    plain = _as_plain_block(block, meta_model)
    kernel = loader.kernels.block(plain)
    if not kernel:
        slow_paths.report("Some blocks run unfused: no fused kernel takes their weights as they are stored.")
        return block

    rng = torch.Generator().manual_seed(index)
    hidden = torch.randn(1, _PROBE_TOKENS, meta_model.config.hidden_size, generator=rng, device="cpu") * _PROBE_SCALE
    hidden = to_device(hidden, loader.device, loader.dtype)
    span = Span(start=0, end=_PROBE_TOKENS, pages=[0])
    probe = _Probe(loader.kernels, cache, BatchMetadata([span], loader.device))
    cos_sin = to_device(rotary.cos_sin([(span, _PROBE_TOKENS)], None), loader.device, loader.dtype)

    with _experts_one_by_one(block):
        expected = block(hidden, position_embeddings=cos_sin, sequences=probe).float()
    fused = FusedBlock(kernel, probe.params)
    actual = fused(hidden.clone(), position_embeddings=cos_sin, sequences=probe)
    errors = (actual - expected).norm(dim=-1) / (expected - hidden).norm(dim=-1)
    sorted_errors = errors[0].sort().values
    # In an MoE the worst token is left out, since it may be a tie in the router.
    error = sorted_errors[-2] if isinstance(plain.mlp, MoE) else sorted_errors[-1]
    if error <= _TOLERANCE:
        return fused
    slow_paths.report(f"{meta_model.block_names[index]} runs unfused: the fused block gave another result.")
    return block


@contextmanager
def _experts_one_by_one(block: nn.Module) -> Iterator[None]:
    """Turns the experts' kernel off. The fused block uses that kernel too, so it cannot be in the reference."""
    with ExitStack() as exit_stack:
        for experts in experts_in(block):
            exit_stack.callback(setattr, experts, "fused", experts.fused)
            experts.fused = None
        yield


def _as_plain_block(block: Any, meta_model: MetaModel) -> PlainBlock:
    modules = dict(block.named_modules())

    def norm(name: str) -> Any:
        if name not in modules:
            return None
        return Norm(modules[name].weight, modules[name].variance_epsilon)

    stages = meta_model.family.stages
    mlp = mlp_of(block)
    return PlainBlock(
        attention_norm=norm("input_layernorm"),
        query_norm=norm("self_attn.q_norm"),
        key_norm=norm("self_attn.k_norm"),
        mlp_norm=norm("post_attention_layernorm"),
        attention=_stage_layers(block, stages[:2]),
        mlp=_as_moe(mlp) if hasattr(mlp, "experts") else _stage_layers(block, stages[2:]),
        residual=getattr(block, "residual_multiplier", 1.0),
    )


def _as_moe(module: Any) -> MoE:
    router = getattr(module, "gate", None) or module.router
    return MoE(
        module=module,
        experts=module.experts.fused,
        router=router.weight,
        top_k=router.top_k,
        renormalizes=getattr(router, "norm_topk_prob", True),
    )


def _stage_layers(root: nn.Module, stages: tuple[tuple[str, ...], ...]) -> Stages:
    """Looks the layers up by name. For a layer that may be prefetched to a GPU, it takes the one on the host."""
    layers_by_stage = []
    for stage in stages:
        layers = [root.get_submodule(name) for name in stage]
        layers_by_stage.append([getattr(layer, "host_layer", layer) for layer in layers])
    return layers_by_stage
