"""Lets humming's own Python run on a CPU: its schemas, configs, checks, padding and dequantization.

Only its CUDA kernels are replaced. The repacked order of the codes is theirs alone, so the stand-in keeps the order.
"""

import json
from types import SimpleNamespace

import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from humming import dtypes, ops, transform
from humming.config import config as layer_config
from humming.device import DeviceInfo
from humming.jit.runtime import KernelRuntime
from humming.utils.weight import dequantize_weight


def install(monkeypatch, sm_version):
    """Returns a list that gets the input's dtype and the config of each launch."""
    launches = []
    gpu = SimpleNamespace(sm_version=sm_version, is_ppu=False, sm_count=4, max_threads_per_sm=64)
    info = object.__new__(DeviceInfo)
    monkeypatch.setattr(DeviceInfo, "_instances", {torch.device("cpu"): info})
    monkeypatch.setattr(DeviceInfo, "_get_value", lambda _: gpu)
    monkeypatch.setattr(KernelRuntime, "_get_compiler", lambda: None)
    monkeypatch.setattr(layer_config, "_cuda_compiler_version", lambda _: (13, 0))
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    monkeypatch.setattr(ops, "unpack_weight", _unpack)
    monkeypatch.setattr(ops, "dequant_weight", _decode_floats)
    monkeypatch.setattr(ops, "process_input", _quantize_input)
    monkeypatch.setattr(transform, "transform_humming_weight", lambda weight, **_: weight.clone())
    monkeypatch.setattr(transform, "transform_humming_weight_scale", lambda scale, **_: scale.clone())
    monkeypatch.setattr(transform, "transform_humming_zero_point", lambda zeros, *_, **__: zeros.clone())
    monkeypatch.setattr(transform, "pack_e8m0_scale_for_fp16", lambda scale: scale)
    monkeypatch.setattr("humming.ops.gemm._prepare_kernels_op", lambda _, *configs: configs)

    def launch(configs, inputs, **arguments):
        layer, compute = map(json.loads, configs[:2])
        launches.append((inputs.dtype, layer))
        return _gemm(layer, compute["gemm_type"], inputs, SimpleNamespace(**arguments))

    monkeypatch.setattr("humming.ops.gemm.launch_kernel", launch)
    return launches


def _unpack(words, num_bits, dtype):
    bits = (words[..., None] >> torch.arange(32)) & 1
    return (bits.flatten(-2).unflatten(-1, (-1, num_bits)) << torch.arange(num_bits)).sum(-1).to(dtype)


def _decode_floats(codes, exponent_bits, mantissa_bits, is_signed):
    codes = codes.to(torch.uint8)
    if (exponent_bits, mantissa_bits) == (4, 3):
        return codes.view(torch.float8_e4m3fn).float()
    assert (exponent_bits, mantissa_bits) == (2, 1)
    return unpack_fp4_from_uint8(codes[:, ::2] | codes[:, 1::2] << 4, *codes.shape, dtype=torch.float32)


def _quantize_input(inputs, quant_dtype, quant_group_size, **_):
    groups = inputs.float().unflatten(1, (-1, quant_group_size or inputs.shape[1]))
    is_integer = quant_dtype == "int8"
    scales = groups.abs().amax(-1).clamp(min=1e-30) / (127 if is_integer else 448)
    levels = (groups / scales[..., None]).flatten(1)
    quantized = levels.round().to(torch.int8) if is_integer else levels.to(torch.float8_e4m3fn)
    return (quantized, scales, None) if quant_group_size else (quantized, None, scales)


def _gemm(layer, gemm_type, inputs, given):
    """The assertions are those of humming's launcher."""
    rows = layer["shape_n"] - layer["pad_shape_n"]
    columns = layer["shape_k"] - layer["pad_shape_k"]
    experts = layer["num_experts"]
    assert inputs.shape[1:] == (columns,)
    assert inputs.dtype == dtypes.torch_dtype_map[dtypes.DataType.from_str(layer["a_dtype"])]
    assert all(tensor.is_contiguous() for tensor in (inputs, *vars(given).values()) if torch.is_tensor(tensor))
    assert given.locks.dtype == torch.int32
    assert given.weight_scale_2 is None or given.weight_scale_2.shape == (experts or 1,)
    x = inputs.float()
    if given.input_scale is not None:
        x = (x.unflatten(1, (given.input_scale.shape[1], -1)) * given.input_scale[..., None]).flatten(1)

    tensors = [given.weight, given.weight_scale, given.zero_point, given.weight_scale_2]
    dtype = dtypes.torch_dtype_map[dtypes.DataType.from_str(layer["c_dtype"])]
    if gemm_type == "dense":
        assert not experts
        return (x @ _matrix(layer, *tensors)[:rows, :columns].T).to(dtype)
    assert gemm_type == "grouped_contiguous"
    assert given.expert_layout.shape == (experts + 1,)
    assert given.expert_layout[0] == 0
    assert (given.outputs.shape, given.outputs.dtype) == ((len(x), rows), dtype)
    for expert in range(experts):
        tokens = slice(*given.expert_layout[expert : expert + 2].tolist())
        matrix = _matrix(layer, *(None if tensor is None else tensor[expert] for tensor in tensors))
        given.outputs[tokens] = x[tokens] @ matrix[:rows, :columns].T
    return given.outputs


def _matrix(layer, codes, scales, zeros, scale_2):
    """humming pads the codes less than the scales."""
    b_dtype = dtypes.DataType.from_str(layer["b_dtype"].replace("uint", "int").replace("int", "uint"))
    padded = codes.new_zeros(layer["shape_n"], layer["shape_k"] * b_dtype.num_bits // 32)
    padded[: codes.shape[0], : codes.shape[1]] = codes
    return dequantize_weight(padded, scales, zeros, scale_2, b_dtype, packed=True)
