"""Why a fast path cannot be taken. Each function gives the reason, or None. The plan and the loader both go by them."""

from functools import lru_cache

from snugfit.architectures.spec import COLWISE, ROWWISE, ModelSpec, MoESpec
from snugfit.checkpoint.header import TORCH_NAMES
from snugfit.config.constants import ACTIVATION_GROUP_SIZE, has_native_kernel
from snugfit.config.engine_config import EngineConfig, ModelConfig
from snugfit.planner.inventory import EXPERT, ParameterInfo, Part


def kernels_obstacle(config: ModelConfig, model_dtype: str, on_gpu: bool) -> str | None:
    """Why no native or Triton kernel can be used, so that everything takes the reference path."""
    if not on_gpu:
        return f"--dtype {TORCH_NAMES[config.dtype]} was given" if config.dtype else None
    if (config.dtype or model_dtype) == "F32":
        return "the Triton kernels do not compute in float32"
    return None


def fused_block_obstacle(block: Part, config: EngineConfig, on_gpu: bool) -> str | None:
    if not (block.block and block.block.plain):
        return "no fused kernel has their structure"
    if on_gpu and not block.block.plain.is_llama_like:
        return "on a GPU, only blocks of Llama's structure have a fused kernel"
    if any(parameter.is_adapter for parameter in block.items):
        return "the fused kernel does not apply adapters"
    if any(parameter.is_split for parameter in block.items):
        return "the fused kernel does not take a layer that is stored split"
    if config.parallel.tensor_parallel_size > 1:
        if any(style not in (COLWISE, ROWWISE) for _, style in block.block.tp_styles):
            return "the fused kernel does not gather a layer's outputs from the ranks"
        if block.block.moe and block.block.plain.dense_mlp:
            return "the fused kernel does not sum a shared expert over the ranks"
    if not on_gpu:
        return _native_obstacle(block, config.model.round_activations, only_experts=False)
    return "the fused kernel does not write an FP8 KV cache" if config.cache.dtype else None


def fused_experts_obstacle(moe: MoESpec, block: Part, config: ModelConfig, on_gpu: bool) -> str | None:
    if any(layer.is_adapter for layer in _linear_layers(block, only_experts=True)):
        return "the fused kernel does not apply adapters"
    if not moe.is_plain:
        return "the fused kernel has only SiLU-gated experts without biases"
    if not on_gpu:
        return _native_obstacle(block, config.round_activations, only_experts=True)
    for layer in _linear_layers(block, only_experts=True):
        obstacle = _quantized_obstacle(layer, config.round_activations)
        if obstacle:
            return obstacle
    return None


def long_rope_obstacle(spec: ModelSpec, max_model_len: int) -> str | None:
    """Why no prefix can be reused, however much memory there is."""
    if spec.long_rope_threshold and spec.long_rope_threshold < max_model_len:
        return f"long RoPE changes every key once a sequence passes {spec.long_rope_threshold:,} tokens"
    return None


@lru_cache(maxsize=1024)
def _native_obstacle(block: Part, round_activations: bool, only_experts: bool) -> str | None:
    plain = block.block.plain if block.block else None
    for layer in _linear_layers(block, only_experts):
        name = layer.name.removesuffix(".weight")
        if plain and name in plain.float_layers + plain.gate_layers and not layer.is_quantized:
            continue
        obstacle = _quantized_obstacle(layer, round_activations)
        if obstacle:
            return obstacle
        if layer.scheme and not has_native_kernel(layer.scheme):
            return f"the native kernels need groups of a multiple of {ACTIVATION_GROUP_SIZE}"
    return None


def _quantized_obstacle(layer: ParameterInfo, round_activations: bool) -> str | None:
    if not layer.is_quantized:
        return "the fused kernel needs quantized weights"
    if round_activations and layer.scheme and layer.scheme.activations:
        return "--round-activations rounds each layer's input"
    return None


def _linear_layers(block: Part, only_experts: bool) -> list[ParameterInfo]:
    layers = [parameter for parameter in block.items if parameter.is_linear]
    if only_experts:
        return [layer for layer in layers if layer.role == EXPERT]
    return layers
