"""Replaces a plain block, or its experts, by the kernels' fused form, after checking that the two agree."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.architectures.dry_pass.plain_block import norm_epsilon
from snugfit.architectures.experts import Experts, experts_in
from snugfit.architectures.spec import MoESpec, PlainBlockSpec
from snugfit.kernels.checks import does_not_run
from snugfit.kernels.interface import AttentionParams, Block, MoE, Norm, PlainBlock, RunExperts, Stages
from snugfit.model.attention import PagedAttention, attention_params
from snugfit.model.devices import to_device
from snugfit.model.forward_context import ScheduledSequence
from snugfit.model.loader import Loader
from snugfit.utils.slow_path_log import SlowPathLog

_EXPERT_STAGES = (("gate_proj", "up_proj"), ("down_proj",))
_PROBE_TOKENS = 5
_PROBE_SCALE = 2**-7  # the input is small, so that 16 bits hold what the block adds to it
# Both forms round the same activations to int8, but a last-bit difference can flip a rounding.
_TOLERANCE = 0.03


@dataclass(frozen=True)
class FusedBlock:
    """A fused kernel for a whole block. It may change the hidden states in place."""

    kernel: Block
    params: AttentionParams
    attention: PagedAttention

    def __call__(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        attention = self.attention
        metadata = attention.context.metadata(hidden.device, attention.is_sliding)
        return self.kernel(hidden, cos, sin, self.params, attention.cache, metadata)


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
    hidden = torch.randn(count, experts.expert_hidden_size, generator=rng, device="cpu")
    hidden = to_device(hidden, loader.device, loader.dtype)
    topk_ids = torch.tensor([[i, (i + 1) % count] for i in range(count)], device=loader.device)
    topk_weights = torch.tensor([[0.75, 0.25]] * count, dtype=loader.dtype, device=loader.device)
    expected = experts.one_by_one(hidden, topk_ids, topk_weights).float()
    errors = (fused(hidden, topk_ids, topk_weights) - expected).norm(dim=-1)
    is_close = errors <= _TOLERANCE * expected.norm(dim=-1)
    # A NaN in the reference is the model's fault and not the kernel's. It is reported when the model runs.
    is_model_fault = ~expected.isfinite().all(dim=-1)
    return bool((is_close | is_model_fault).all())


def fuse(block: nn.Module, attention: PagedAttention, loader: Loader, slow_paths: SlowPathLog) -> FusedBlock | None:
    """Returns None if no kernel takes the block, or if the two disagree on random input."""
    meta_model = loader.meta_model
    index = attention.block_index
    spec = meta_model.spec.blocks[index]
    assert spec.plain
    kernel = loader.kernels.block(_as_plain_block(block, spec.plain, spec.moe))
    if not kernel:
        slow_paths.report("Some blocks run unfused: no fused kernel takes their weights as they are stored.")
        return None
    sinks = attrgetter(spec.plain.sinks)(block) if spec.plain.sinks else None
    fused = FusedBlock(kernel, attention_params(attention.spec, attention.spec.num_heads, sinks), attention)

    rng = torch.Generator().manual_seed(index)
    hidden = torch.randn(1, _PROBE_TOKENS, meta_model.spec.hidden_size, generator=rng, device="cpu") * _PROBE_SCALE
    angles = torch.randn(1, _PROBE_TOKENS, spec.plain.rotary_dim // 2, generator=rng, device="cpu").repeat(1, 1, 2)
    hidden, cos, sin = to_device((hidden, angles.cos(), angles.sin()), loader.device, loader.dtype)
    position_ids = torch.arange(_PROBE_TOKENS, device=loader.device)[None]
    probe = ScheduledSequence([0] * _PROBE_TOKENS, start=0, seq_len=_PROBE_TOKENS, pages=[0], sliding_pages=[0])
    attention.context.begin([probe])
    with _experts_one_by_one(block):
        expected = block(hidden, position_embeddings=(cos, sin), position_ids=position_ids, attention_mask=None).float()
    try:
        actual = fused(hidden.clone(), cos, sin)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:
        slow_paths.report(f"Some blocks run unfused: the fused block {does_not_run(failure)}.")
        return None
    errors = (actual - expected).norm(dim=-1) / (expected - hidden).norm(dim=-1)
    sorted_errors = errors[0].sort().values
    # In an MoE the worst token is left out, since it may be a tie in the router.
    error = sorted_errors[-2] if spec.moe else sorted_errors[-1]
    if error <= _TOLERANCE:
        return fused
    slow_paths.report(f"{meta_model.block_names[index]} runs unfused: the fused block gave another result.")
    return None


@contextmanager
def _experts_one_by_one(block: nn.Module) -> Iterator[None]:
    """Turns the experts' kernel off. The fused block uses that kernel too, so it cannot be in the reference."""
    with ExitStack() as exit_stack:
        for experts in experts_in(block):
            exit_stack.callback(setattr, experts, "fused", experts.fused)
            experts.fused = None
        yield


def _as_plain_block(block: Any, plain: PlainBlockSpec, moe: MoESpec | None) -> PlainBlock:
    def norm(name: str | None) -> Any:
        if name is None:
            return None
        module = block.get_submodule(name)
        weight = module.weight + plain.norm_offset if plain.norm_offset else module.weight
        return Norm(weight, norm_epsilon(module) or 0.0)

    mlp: Stages | MoE
    if moe:
        mlp = MoE(
            module=block.get_submodule(moe.name.rpartition(".")[0]),
            experts=block.get_submodule(moe.name).fused,
            router=block.get_submodule(plain.router).weight,
            top_k=moe.top_k,
            renormalizes=plain.renormalizes,
        )
    else:
        assert plain.down
        mlp = _stage_layers(block, (plain.gate_up, (plain.down,)))
    return PlainBlock(
        attention_norm=norm(plain.attention_norm),
        query_norm=norm(plain.query_norm),
        key_norm=norm(plain.key_norm),
        mlp_norm=norm(plain.mlp_norm),
        attention=_stage_layers(block, (plain.qkv, (plain.out,))),
        mlp=mlp,
        residual=plain.residual,
        attention_output_norm=norm(plain.attention_output_norm),
        mlp_output_norm=norm(plain.mlp_output_norm),
        is_gelu=plain.is_gelu,
    )


def _stage_layers(root: nn.Module, stages: tuple[tuple[str, ...], ...]) -> Stages:
    """Looks the layers up by name. For a layer that may be prefetched to a GPU, it takes the one on the host."""
    layers_by_stage = []
    for stage in stages:
        layers = [root.get_submodule(name) for name in stage]
        layers_by_stage.append([getattr(layer, "host_layer", layer) for layer in layers])
    return layers_by_stage
