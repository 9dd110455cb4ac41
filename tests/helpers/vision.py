"""A tiny LLaVA in its authors' layout."""

import torch
import transformers
from safetensors.torch import save_file

from tests.helpers.foreign import to_gptq
from tests.helpers.tiny import edit_json, make_model

VISION_ENCODER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TILES = {
    "image_aspect_ratio": "anyres",
    "mm_patch_merge_type": "spatial_unpad",
    "image_grid_pinpoints": [[16, 32], [32, 32]],
}


def original_llava(folder, projector="mlp2x_gelu", **settings):
    """A 4-bit base, a float projector in its own file, a separate tower, no image token and no chat template."""
    make_model(folder)
    to_gptq(folder)
    (folder / "chat_template.jinja").unlink()
    vision_encoder = transformers.CLIPVisionModel(
        transformers.CLIPVisionConfig(image_size=16, patch_size=8, **VISION_ENCODER)
    )
    vision_encoder.config.save_pretrained(folder / "tower")
    state = {
        f"vision_model.{name.removeprefix('vision_model.')}": value
        for name, value in vision_encoder.state_dict().items()
    }
    save_file(state | {"text_model.unused": torch.ones(1)}, folder / "tower/model.safetensors")
    (folder / "tower/preprocessor_config.json").write_text('{"size": 16, "crop_size": 16, "resample": 3}')
    layers = {"": (128, 32)} if projector == "linear" else {"0.": (128, 32), "2.": (128, 128)}
    state = {"model.image_newline": torch.randn(128)} if settings.get("image_aspect_ratio") == "anyres" else {}
    for name, shape in layers.items():
        state |= {
            f"model.mm_projector.{name}weight": torch.randn(shape) / 9,
            f"model.mm_projector.{name}bias": torch.randn(128) / 9,
        }
    torch.save(state, folder / "mm_projector.bin")
    edit_json(
        folder / "config.json",
        model_type="llava_llama",
        mm_vision_tower="tower",
        mm_projector_type=projector,
        **settings,
    )
    return folder


def ask(*images):
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is this?"}]}]
