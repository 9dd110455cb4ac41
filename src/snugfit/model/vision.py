"""From pictures to the features that stand in a prompt in place of tokens."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from snugfit.architectures.meta_model import MetaModel
from snugfit.architectures.spec import VisionSpec, image_settings
from snugfit.checkpoint.llava import IMAGE_MARK
from snugfit.model.images import ImageSource, open_image
from snugfit.utils.errors import InputError

IMAGE_TOKEN = -200  # in a list of tokens, the place of one image feature
_TILED = {"idefics3": "Idefics3ImageProcessorPil", "smolvlm": "SmolVLMImageProcessorPil"}


def image_processor(meta_model: MetaModel) -> Any:
    checkpoint, config = meta_model.checkpoint, meta_model.model.config
    folder = checkpoint.vision_encoder_folder or checkpoint.folder
    settings = image_settings(folder)
    if not settings:
        raise InputError(f"{folder} has no preprocessor_config.json, which says how to prepare an image.")
    settings = {key: value for key, value in settings.items() if not key.endswith(("_type", "_class"))}
    if config.model_type in _TILED:
        return getattr(transformers, _TILED[config.model_type])(**settings)
    if config.model_type == "llava_next":
        return transformers.LlavaNextImageProcessorPil(
            **settings | {"image_grid_pinpoints": config.image_grid_pinpoints}
        )
    if checkpoint.vision_encoder_folder:
        settings["do_pad"] = checkpoint.stored_config.get("image_aspect_ratio") == "pad"
    return transformers.LlavaImageProcessorPil(**settings)


class ImageEncoder:
    def __init__(self, meta_model: MetaModel) -> None:
        self.meta_model, self.processor = meta_model, image_processor(meta_model)
        self.is_tiled = meta_model.model.config.model_type in _TILED

    def prepare(self, image: ImageSource) -> Mapping[str, Any]:
        return self.processor([open_image(image)], return_tensors="pt")

    def features(self, model: Any, prepared: Mapping[str, Any], device: torch.device, dtype: torch.dtype) -> Tensor:
        return torch.cat(image_features(model, prepared["pixel_values"].to(device, dtype), prepared.get("image_sizes")))

    def layout(self, size: tuple[int, int], encode: Callable[[str], list[int]]) -> list[int]:
        """The tokens of a picture of this width and height, with an IMAGE for each feature."""
        model, (width, height) = self.meta_model.model, size
        if not self.is_tiled:  # the tower without its weights gives the count at no cost
            grids, side = getattr(model.config, "image_grid_pinpoints", ()), model.config.vision_config.image_size
            tiles = [1, 1 + max(map(math.prod, grids)) // side**2] if model.config.model_type == "llava_next" else [1]
            pixels = torch.empty(*tiles, 3, side, side, dtype=self.meta_model.dtype, device="meta")
            sizes = torch.tensor([[height, width]], device="cpu") if len(tiles) > 1 else None
            return [IMAGE_TOKEN] * len(image_features(model, pixels, sizes)[0])
        _, rows, columns = self.processor.get_number_of_image_patches(height, width, {})
        fence, tile = "<fake_token_around_image>", IMAGE_MARK * model.base_model.image_seq_len
        lines = ["".join(f"{fence}<row_{r + 1}_col_{c + 1}>{tile}" for c in range(columns)) for r in range(rows)]
        text = "".join(f"{line}\n" for line in lines) + "\n" * bool(lines) + f"{fence}<global-img>{tile}{fence}"
        return [IMAGE_TOKEN if token == model.config.image_token_id else token for token in encode(text)]


def image_features(model: Any, pixel_values: Tensor, image_sizes: Tensor | None) -> list[Tensor]:
    """[features, hidden size] for each image, or for each tile where the prompt names the tiles."""

    def features(*inputs: Tensor) -> list[Tensor]:
        return list(model.base_model.get_image_features(*inputs, return_dict=True).pooler_output)

    if model.config.model_type in _TILED:  # one at a time: seventeen tiles' activations would not be small
        tiles = pixel_values.flatten(0, 1)
        return [features(tile[None, None])[0].flatten(0, -2) for tile in tiles if tile.any()]
    if model.config.model_type != "llava_next":
        return features(pixel_values)
    if image_sizes is None:
        raise InputError("LLaVA-NeXT needs image_sizes with pixel_values.")
    return features(pixel_values, image_sizes)


def blank_image(vision_encoder: VisionSpec, config: Any) -> tuple[Tensor, Tensor | None]:
    """The pixel values and sizes of the smallest picture, for a warm-up."""
    tiles, sizes = [1], None
    if config.model_type == "llava_next":
        height, width = min(config.image_grid_pinpoints, key=math.prod)
        tiles, sizes = (
            [1, 1 + height * width // vision_encoder.image_size**2],
            torch.tensor([[height, width]], device="cpu"),
        )
    elif config.model_type in _TILED:
        tiles = [1, 1]
    return torch.ones(*tiles, 3, vision_encoder.image_size, vision_encoder.image_size, device="cpu"), sizes


def place_features(tokens: list[int], mark: int, features: list[Tensor]) -> tuple[list[int], Tensor]:
    """`tokens` has a mark for each image, or already one for each feature."""
    marks, counts = sum(token in (mark, IMAGE_TOKEN) for token in tokens), [len(image) for image in features]
    if marks not in (len(counts), sum(counts)):
        raise InputError(f"The prompt marks {marks} places for images, and there are {len(counts)} images.")
    sizes = iter(counts if marks == len(counts) else [1] * marks)
    placed = [
        new for token in tokens for new in ([IMAGE_TOKEN] * next(sizes) if token in (mark, IMAGE_TOKEN) else [token])
    ]
    return placed, torch.cat(features)


def save_processor(meta_model: MetaModel, tokenizer: Any, folder: Path) -> None:
    """The files that transformers and vLLM need to prepare a prompt, which the original LLaVA layout lacks."""
    config = meta_model.model.config
    processor = transformers.LlavaNextProcessor if config.model_type == "llava_next" else transformers.LlavaProcessor
    images = image_processor(meta_model)
    processor(
        image_processor=images,
        tokenizer=tokenizer,
        chat_template=tokenizer.chat_template,
        patch_size=config.vision_config.patch_size,
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        num_additional_image_tokens=1,  # CLIP's class token
    ).save_pretrained(folder)
    images.save_pretrained(folder)
