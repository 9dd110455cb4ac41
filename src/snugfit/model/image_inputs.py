"""The inputs of a model's forward for one prompt with images, as its processor gives them."""

import copy
from typing import Any

import torch
from torch import Tensor

from snugfit.architectures.meta_model import MetaModel
from snugfit.architectures.spec import VisionSpec
from snugfit.model.vision import IMAGE_TOKEN
from snugfit.utils.errors import InputError

Inputs = dict[str, Any]


def require_vision(meta_model: MetaModel) -> VisionSpec:
    """Refuses a model whose images would not be computed as transformers computes them."""
    spec = meta_model.spec
    if not meta_model.takes_images:
        reason = "it has no vision encoder that transformers runs"
    elif not spec.vision:
        reason = "its vision encoder is not a module apart from its language model"
    elif image_token_id(meta_model) < 0:
        reason = "its config names no token for an image"
    elif spec.vision.is_two_way and spec.general_reason:
        reason = f"its image tokens see each other, which the general path cannot do ({spec.general_reason})"
    else:
        return spec.vision
    raise InputError(f"snugfit runs this model on text only: {reason}.")


def image_token_id(meta_model: MetaModel) -> int:
    """The id whose embedding an image's feature replaces, or -1."""
    for name in ("image_token_id", "image_token_index"):
        token_id = getattr(meta_model.model.config, name, None)
        if isinstance(token_id, int):
            return token_id
    return -1


def with_image_tokens(ids: list[int], token_id: int) -> list[int]:
    return [IMAGE_TOKEN if token == token_id else token for token in ids]


def token_inputs(inputs: Inputs) -> dict[str, Tensor]:
    """The ids, and the other inputs with an entry for each token, such as the token types."""
    shape = inputs["input_ids"].shape
    found = {}
    for name, value in inputs.items():
        if not isinstance(value, Tensor) or value.shape[:2] != shape:
            continue
        # An image may have as many tiles or patches as the prompt has tokens.
        is_plain = value.ndim == 2 and not name.startswith(("pixel", "image"))
        if is_plain or name.endswith(("type_ids", "cross_attention_mask")):
            found[name] = value
    return found


def position_ids_of(model: Any, inputs: Inputs) -> list[list[int]] | None:
    """With M-RoPE, the position of each token on each axis, as `generate` would compute it."""
    ids = inputs["input_ids"]
    # The model keeps the prompt's `rope_deltas` on itself or on a child, so it is given copies of those.
    model = copy.copy(model)
    model._modules = {name: copy.copy(child) for name, child in model._modules.items()}
    arguments = inputs | {"attention_mask": torch.ones_like(ids)}
    try:
        with torch.device("cpu"):
            positions = model._prepare_position_ids_for_generation(ids, arguments)
    except Exception as error:  # the model's code may raise anything
        raise InputError(f"The positions of the prompt's images cannot be computed: {error!s:.300}") from error
    if positions.ndim == 3:
        return positions[:, 0].tolist()
    if hasattr(model.base_model, "get_rope_index"):
        raise InputError("snugfit runs this model on text only: it does not tell the positions of its images.")
    return None
