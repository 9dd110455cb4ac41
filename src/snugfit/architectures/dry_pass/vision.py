"""How a model's images reach its language model, and the sizes of the largest one."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.architectures.attention import EAGER, use_attention
from snugfit.architectures.dry_pass.image_sizes import encoder_elements, largest_image
from snugfit.architectures.spec import BlockSpec, ModelSpec, VisionSpec
from snugfit.architectures.stubs import Stub, replacing
from snugfit.architectures.tensors import tensors_in
from snugfit.checkpoint.reader import Checkpoint

# A prompt with two images, as processors mark it.
_TOKEN_TYPES = (0, 0, 1, 1, 0, 1, 1, 0)
_TOKEN_TYPE_ARGUMENTS = ("token_type_ids", "mm_token_type_ids")


def vision_spec(model: Any, spec: ModelSpec, checkpoint: Checkpoint, blocks_name: str, ids: Tensor) -> VisionSpec:
    """`ids` are ordinary tokens. The model must have stand-in weights."""
    encoders = [model.get_submodule(name) for name in spec.vision_modules if not spec.is_audio(name)]
    image = largest_image(model, encoders, checkpoint)
    sees_later = _sees_later(model, spec, blocks_name, ids[:, : len(_TOKEN_TYPES)])
    is_image = torch.tensor(_TOKEN_TYPES, dtype=torch.bool)
    within_images = torch.diag(is_image[:-1] & is_image[1:], 1)
    has_cross_attention = not all(block.runs_on_text for block in spec.blocks)
    return VisionSpec(
        max_tokens=1 if has_cross_attention else image.num_tokens,
        pixel_elements=image.pixel_elements,
        encoder_elements=encoder_elements(model.config, encoders, image, spec.hidden_size),
        feature_elements=_feature_elements(model.config, spec),
        is_two_way=bool(sees_later.any()),
        is_prefix_lm=bool((sees_later & ~within_images).any()),
        has_cross_attention=has_cross_attention,
        keys_per_image=image.num_patches if has_cross_attention else 0,
        elements_per_key=2 * spec.hidden_size * spec.num_kv_heads // spec.num_heads if has_cross_attention else 0,
        encodes_apart=image.is_plain_batch,
    )


def is_audio_module(model: nn.Module, name: str) -> bool:
    """A projector states no modality, and some encoders inherit all those of the whole model."""
    modalities = getattr(model.get_submodule(name), "input_modalities", ())
    return modalities in ("audio", ("audio",), ["audio"]) or "audio" in name


def _sees_later(model: Any, spec: ModelSpec, blocks_name: str, ids: Tensor) -> Tensor:
    """[queries, keys]: where some block lets a token of the prompt with two images see a later one."""
    num_tokens = ids.shape[1]
    visible = torch.zeros(num_tokens, num_tokens, dtype=torch.bool)

    def note_masks(block: BlockSpec, /, *args: Any, **kwargs: Any) -> Any:
        for tensor in tensors_in([args, kwargs]):
            if tensor.shape == (1, 1, num_tokens, num_tokens):
                mask = tensor[0, 0]
                visible.logical_or_(mask if mask.dtype == torch.bool else mask == 0)
        hidden = args[0] if args else kwargs["hidden_states"]
        return hidden if block.output_length is None else (hidden, *[None] * (block.output_length - 1))

    stubs = {}
    for index, block in enumerate(spec.blocks):
        name = f"{blocks_name}.{index}"
        stubs[name] = Stub(partial(note_masks, block), model.get_submodule(name))
    accepted = inspect.signature(model.forward).parameters
    token_types = {name: torch.tensor([_TOKEN_TYPES]) for name in _TOKEN_TYPE_ARGUMENTS if name in accepted}
    if token_types:
        use_attention(model, EAGER)
        with replacing(model, stubs):
            model(input_ids=ids, position_ids=torch.arange(num_tokens)[None], use_cache=False, **token_types)
    return visible.triu(1)


def _feature_elements(config: Any, spec: ModelSpec) -> int:
    """The embedding, DeepStack's features for later blocks, and the inputs that each block has of its own."""
    num_deepstack = len(getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", None) or ())
    per_layer = getattr(config.get_text_config(), "hidden_size_per_layer_input", None) or 0
    return (1 + num_deepstack) * spec.hidden_size + spec.num_layers * per_layer
