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


def original_llava(folder, projector="mlp2x_gelu", **overrides):
    """Writes a 4-bit base with no image token or chat template. Its projector and vision encoder are separate files."""
    make_model(folder)
    to_gptq(folder)
    (folder / "chat_template.jinja").unlink()
    _save_vision_encoder(folder / "tower")
    has_newline = overrides.get("image_aspect_ratio") == "anyres"
    _save_projector(folder / "mm_projector.bin", projector, has_newline)
    edit_json(
        folder / "config.json",
        model_type="llava_llama",
        mm_vision_tower="tower",
        mm_projector_type=projector,
        **overrides,
    )
    return folder


def _save_vision_encoder(folder):
    config = transformers.CLIPVisionConfig(image_size=16, patch_size=8, **VISION_ENCODER)
    vision_encoder = transformers.CLIPVisionModel(config)
    vision_encoder.config.save_pretrained(folder)
    state = {}
    for name, tensor in vision_encoder.state_dict().items():
        state["vision_model." + name.removeprefix("vision_model.")] = tensor
    state["text_model.unused"] = torch.ones(1)  # a real CLIP checkpoint holds its text model too
    save_file(state, folder / "model.safetensors")
    (folder / "preprocessor_config.json").write_text('{"size": 16, "crop_size": 16, "resample": 3}')


def _save_projector(path, projector, has_newline):
    state = {}
    if has_newline:
        state["model.image_newline"] = torch.randn(128)
    shapes = {"": (128, 32)} if projector == "linear" else {"0.": (128, 32), "2.": (128, 128)}
    for prefix, shape in shapes.items():
        state[f"model.mm_projector.{prefix}weight"] = torch.randn(shape) / 9
        state[f"model.mm_projector.{prefix}bias"] = torch.randn(128) / 9
    torch.save(state, path)


def ask(*images):
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is this?"}]}]
