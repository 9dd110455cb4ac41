"""Replaces a plain block, or its experts, by the kernels' fused form, after checking that the two agree."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.architectures.experts import Experts, experts_in
from snugfit.architectures.plain_spec import PlainBlockSpec, SelfAttentionSpec
from snugfit.architectures.stubs import replacing
from snugfit.kernels.checks import does_not_run
from snugfit.kernels.interface import AttentionParams, Block, DeltaNetBlock, RunExperts, Stages
from snugfit.kernels.sublayers import DeltaNet
from snugfit.model.attention import PagedAttention, attention_params
from snugfit.model.devices import to_device
from snugfit.model.forward_context import ForwardContext, ScheduledSequence
from snugfit.model.kernel_scans import KernelScans
from snugfit.model.loader import Loader
from snugfit.model.plain_weights import PlainWeights, local_layer
from snugfit.model.resident import ResidentLoader
from snugfit.utils.slow_path_log import SlowPathLog
from snugfit.weights import DenseWeight

_EXPERT_STAGES = (("gate_proj", "up_proj"), ("down_proj",))
_PROBE_TOKENS = 5
_PROBE_SCALE = 2**-7  # the input is small, so that 16 bits hold what the block adds to it
# Both forms round the same activations to int8, but a last-bit difference can flip a rounding.
_TOLERANCE = 0.03


@dataclass(frozen=True)
class _WithAttention:
    kernel: Block
    params: AttentionParams
    attention: PagedAttention

    def __call__(self, hidden: Tensor, position_embeddings: Any) -> Tensor:
        attention = self.attention
        cos, sin = position_embeddings
        metadata = attention.context.metadata(hidden.device, attention.is_sliding)
        return self.kernel(hidden, cos, sin, self.params, attention.cache, metadata)


@dataclass(frozen=True)
class _WithDeltaNet:
    """It shares its states with the unfused mixer, which takes the passes that have images."""

    kernel: DeltaNetBlock
    weights: DeltaNet
    scans: KernelScans

    def __call__(self, hidden: Tensor, position_embeddings: Any) -> Tensor:
        scans = self.scans
        conv_shape, shape = self.weights.state_shapes
        conv_states = scans.conv_states(0, conv_shape, hidden.device)
        states = scans.recurrent_states(shape, hidden.device)
        hidden, inputs = self.kernel(hidden, scans.context.lengths, conv_states, states, scans.context.has_draft_tokens)
        if inputs:
            conv_input, *recurrence_inputs = inputs
            scans.keep_conv_inputs(0, conv_input, self.weights.conv_weight, bias=None, has_silu=True)
            scans.keep_recurrence_inputs(*recurrence_inputs)
        return hidden


FusedBlock = _WithAttention | _WithDeltaNet  # it may change the hidden states in place


def fuse_experts(block: nn.Module, index: int, loader: Loader, slow_paths: SlowPathLog) -> None:
    """Gives the block's experts a fused kernel, if one takes their weights and gives the same result."""
    name = loader.meta_model.block_names[index]
    for experts in experts_in(block):
        stages = [[] if expert is None else _stage_layers(expert) for expert in experts]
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


def fuse(
    block: nn.Module, index: int, mixer: PagedAttention | KernelScans, loader: ResidentLoader, slow_paths: SlowPathLog
) -> FusedBlock | None:
    """Returns None if no kernel takes the block, or if the two disagree on random input.

    Each rank checks its own part, and may choose otherwise than the others: both forms sum over the ranks alike.
    """
    plain = loader.meta_model.spec.blocks[index].plain
    assert plain
    with replacing(block, _rounded_gates(block, plain, loader)), loader.collectives.without_sums():
        fused = _make_fused(block, index, mixer, loader)
        if fused is None:
            slow_paths.report("Some blocks run unfused: no fused kernel takes their weights as they are stored.")
            return None
        fault = _fault_of(fused, block, index, mixer.context, loader)
    if fault:
        slow_paths.report(fault)
        return None
    return fused


def _rounded_gates(block: nn.Module, plain: PlainBlockSpec, loader: ResidentLoader) -> dict[str, nn.Module]:
    layers = {name: local_layer(block.get_submodule(name)) for name in plain.gate_layers}
    return {name: loader.in_8_bits(layer) for name, layer in layers.items() if isinstance(layer.stored, DenseWeight)}


def _make_fused(
    block: nn.Module, index: int, mixer: PagedAttention | KernelScans, loader: ResidentLoader
) -> FusedBlock | None:
    spec = loader.meta_model.spec.blocks[index]
    assert spec.plain
    weights = PlainWeights(block, spec.plain, spec.moe, loader).gather()
    if isinstance(mixer, KernelScans):
        assert isinstance(weights.mixer, DeltaNet)
        delta_net_kernel = loader.kernels.delta_net_block(weights)
        return _WithDeltaNet(delta_net_kernel, weights.mixer, mixer) if delta_net_kernel else None

    sinks = None
    if isinstance(spec.plain.mixer, SelfAttentionSpec) and spec.plain.mixer.sinks:
        sinks = attrgetter(spec.plain.mixer.sinks)(block)
    params = attention_params(mixer.spec, len(loader.shard_plan.heads(spec, mixer.spec)), sinks)
    kernel = loader.kernels.block(weights)
    return _WithAttention(kernel, params, mixer) if kernel else None


def _fault_of(fused: FusedBlock, block: nn.Module, index: int, context: ForwardContext, loader: Loader) -> str | None:
    meta_model = loader.meta_model
    spec = meta_model.spec.blocks[index]
    assert spec.plain
    rng = torch.Generator().manual_seed(index)
    hidden = torch.randn(1, _PROBE_TOKENS, meta_model.spec.hidden_size, generator=rng, device="cpu") * _PROBE_SCALE
    angles = torch.randn(1, _PROBE_TOKENS, spec.plain.rotary_dim // 2, generator=rng, device="cpu").repeat(1, 1, 2)
    hidden, cos, sin = to_device((hidden, angles.cos(), angles.sin()), loader.device, loader.dtype)
    position_ids = torch.arange(_PROBE_TOKENS, device=loader.device)[None]
    with _probing(context), _experts_one_by_one(block):
        expected = block(hidden, position_embeddings=(cos, sin), position_ids=position_ids, attention_mask=None).float()
    try:
        with _probing(context):
            actual = fused(hidden.clone(), (cos, sin))
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:
        return f"Some blocks run unfused: the fused block {does_not_run(failure)}."
    errors = (actual - expected).norm(dim=-1) / (expected - hidden).norm(dim=-1)
    sorted_errors = errors[0].sort().values
    # In an MoE the worst token is left out, since it may be a tie in the router.
    error = sorted_errors[-2] if spec.moe else sorted_errors[-1]
    if error <= _TOLERANCE:
        return None
    return f"{meta_model.block_names[index]} runs unfused: the fused block gave another result."


@contextmanager
def _probing(context: ForwardContext) -> Iterator[None]:
    """A pass of one new sequence, which leaves no state behind."""
    probe = ScheduledSequence([0] * _PROBE_TOKENS, start=0, seq_len=_PROBE_TOKENS, pages=[0], sliding_pages=[0])
    context.begin([probe])
    try:
        yield
    finally:
        context.caches.clear()


@contextmanager
def _experts_one_by_one(block: nn.Module) -> Iterator[None]:
    """Turns the experts' kernel off. The fused block uses that kernel too, so it cannot be in the reference."""
    with ExitStack() as exit_stack:
        for experts in experts_in(block):
            exit_stack.callback(setattr, experts, "fused", experts.fused)
            experts.fused = None
        yield


def _stage_layers(expert: nn.Module) -> Stages:
    return [[local_layer(expert.get_submodule(name)) for name in stage] for stage in _EXPERT_STAGES]
