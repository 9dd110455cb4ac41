"""What each block needs in a step besides the hidden states. Blocks that need the same tensors share them."""

from typing import Any

import torch
from torch import Tensor

from snugfit.engine.sequence import ScheduledSequence
from snugfit.kernels.interface import BatchMetadata
from snugfit.model.devices import to_device
from snugfit.model.placed import PlacedBlock
from snugfit.model.rotary import RotaryEmbedding


def cos_sin_per_block(blocks: list[PlacedBlock], rotary: RotaryEmbedding, batch: list[ScheduledSequence]) -> list[Any]:
    """RoPE's cos and sin, computed once for each layer type, and moved once to each device and dtype."""
    spans = [(scheduled.span(), scheduled.seq_len) for scheduled in batch]
    computed: dict[str | None, Any] = {}
    moved: dict[tuple[str | None, torch.device, torch.dtype], Any] = {}
    per_block = []
    for block in blocks:
        layer_type = rotary.layer_types[block.index]
        loader = block.loader
        key = (layer_type, loader.device, loader.dtype)
        cos_sin = moved.get(key)
        if cos_sin is None:
            if layer_type not in computed:
                computed[layer_type] = rotary.cos_sin(spans, layer_type)
            cos_sin = to_device(computed[layer_type], loader.device, loader.dtype)
            moved[key] = cos_sin
        per_block.append(cos_sin)
    return per_block


def metadata_per_block(
    blocks: list[PlacedBlock], batch: list[ScheduledSequence], min_pages: int
) -> list[BatchMetadata]:
    """The attention metadata, built once for each device and kind of page table. Tables are padded to `min_pages`."""
    built: dict[tuple[torch.device, bool], BatchMetadata] = {}
    per_block = []
    for block in blocks:
        device = block.loader.device
        key = (device, block.is_sliding)
        metadata = built.get(key)
        if metadata is None:
            spans = [scheduled.span(block.is_sliding) for scheduled in batch]
            metadata = BatchMetadata(spans, device, min_pages)
            built[key] = metadata
        per_block.append(metadata)
    return per_block


def distinct_tensors(cos_sin: list[Any], metadata: list[BatchMetadata]) -> list[Tensor]:
    """Each tensor of the blocks' inputs once, in an order that is the same in every step."""
    tensors: list[Tensor] = []
    for block_cos_sin, block_metadata in zip(cos_sin, metadata, strict=True):
        if isinstance(block_cos_sin, tuple):
            tensors += block_cos_sin
        else:  # DeepSeek-V2 has both in one complex tensor
            tensors.append(block_cos_sin)
        tensors += block_metadata.tensors
    return list(dict.fromkeys(tensors))
