"""`quant_method: mxfp4`, in which gpt-oss is published. Only the experts are quantized, and they are stacked."""

from dataclasses import replace
from typing import Any

from snugfit.config.scheme import Scheme
from snugfit.formats.layouts.entry import Entry, StoredLayer

METHOD = "mxfp4"
LAYOUT = "mxfp4"
GROUP_SIZE = 32
SCHEME = Scheme(bits=4, group_size=GROUP_SIZE, kind="mxfp4", scale_dtype="U8")
BLOCKS = "_blocks"  # [experts, outputs, groups, 16], with two codes in each byte
SCALES = "_scales"  # [experts, outputs, groups]


def describe(layer: StoredLayer, config: dict[str, Any]) -> Entry:
    """The entry has the shape of the stack in floats, which is [experts, inputs, outputs]."""
    module, _, parameter = layer.stem.rpartition(".")
    experts = StoredLayer(layer.checkpoint, module)
    blocks = experts.claim(parameter + BLOCKS, ("U8",), (None, None, None, GROUP_SIZE // 2))
    num_experts, outputs, groups, _ = blocks.shape
    experts.claim(parameter + SCALES, ("U8", "F8_E8M0"), (num_experts, outputs, groups))
    shape = (num_experts, groups * GROUP_SIZE, outputs)
    return Entry(layer.stem, shape, tensors=tuple(experts.claimed), scheme=SCHEME, layout=LAYOUT)


def experts_of(stack: Entry) -> list[Entry]:
    """Each expert's matrix of [outputs, inputs]."""
    num_experts, inputs, outputs = stack.shape
    return [replace(stack, shape=(outputs, inputs), first_row=index * outputs) for index in range(num_experts)]
