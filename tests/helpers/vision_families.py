"""Tiny models, one for each way in which images reach a language model, with transformers' processors."""

import io
from types import SimpleNamespace
from unittest.mock import patch

import torch
import transformers
from PIL import Image

from tests.helpers.tiny import DIMENSIONS, VOCABULARY, save_tokenizer

_FIRST_SPECIAL = 260
_TEXT = DIMENSIONS | {"vocab_size": VOCABULARY + 8, "head_dim": 32}
_SIGLIP = {
    "model_type": "siglip_vision_model",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 48,
    "patch_size": 8,
    "vision_use_head": False,
}
_SQUARE = {"height": 48, "width": 48}


def noise(width, height, seed):
    pixels = torch.randint(256, (height, width, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    pixels[..., seed % 3] = 255  # a tint, as all noise looks alike to a model
    file = io.BytesIO()
    Image.fromarray(pixels.numpy()).save(file, "PNG")
    return file.getvalue()


def chat(second_image, question):
    parts = [
        {"type": "text", "text": "See "},
        {"type": "image", "image": noise(96, 64, seed=0)},
        {"type": "text", "text": " and "},
        {"type": "image", "image": second_image},
        {"type": "text", "text": question + " Look closely, please."},
    ]
    return [{"role": "user", "content": parts}]


CHATS = [
    chat(noise(48, 112, seed=1), "How do they differ?"),
    chat(noise(48, 112, seed=2), "How do they differ?"),
    chat(noise(48, 112, seed=1), "How do they agree?"),
]


def worst_error(actual, expected):
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


@torch.no_grad()
def stock_answer(model, processor, messages):
    images = [Image.open(io.BytesIO(part["image"])) for part in messages[0]["content"] if "image" in part]
    text = processor.apply_chat_template(messages)
    inputs = processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
    inputs.pop("labels", None)
    tokens = model.generate(**inputs, max_new_tokens=6, do_sample=False, eos_token_id=999)[0, -6:].tolist()
    return SimpleNamespace(inputs=inputs, logits=model(**inputs).logits[0], tokens=tokens)


def qwen3_vl(folder):
    """M-RoPE and DeepStack."""
    tokens = {
        "image_token": "<pad_i>",
        "video_token": "<pad_v>",
        "vision_start_token": "<(>",
        "vision_end_token": "<)>",
    }
    tokenizer = _tokenizer(folder, "<(><pad_i><)>", tokens)
    size = {"shortest_edge": 32**2, "longest_edge": 96**2}
    images = transformers.Qwen2VLImageProcessorPil(patch_size=8, size=size)
    images.save_pretrained(folder)
    with patch.object(transformers.Qwen3VLProcessor, "check_argument_for_proper_class"):  # video needs torchvision
        processor = transformers.Qwen3VLProcessor(images, tokenizer, None, chat_template=tokenizer.chat_template)
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "patch_size": 8}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
    config = transformers.Qwen3VLConfig(
        text_config=_TEXT | {"num_hidden_layers": 3, "rope_parameters": rope},
        vision_config=vision
        | {"out_hidden_size": 128, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
        **{f"{name}_id": _FIRST_SPECIAL + index for index, name in enumerate(tokens)},
    )
    return _save(folder, config), processor


def gemma3(folder):
    """An image's tokens see each other, and are more than the sliding window."""
    tokenizer = _tokenizer(folder, "<(>", {"image_token": "<soft>", "boi_token": "<(>", "eoi_token": "<)>"})
    processor = transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessorPil(size=_SQUARE), tokenizer, tokenizer.chat_template, image_seq_length=36
    )
    processor.save_pretrained(folder)
    text = _TEXT | {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=_SIGLIP, mm_tokens_per_image=36, image_token_index=_FIRST_SPECIAL
    )
    return _save(folder, config), processor


def paligemma(folder):
    """All of the prompt's tokens see each other."""
    tokenizer = _tokenizer(folder, "<image>", {"image_token": "<image>"})
    images = transformers.SiglipImageProcessorPil(size=_SQUARE)
    images.image_seq_length = 36
    processor = transformers.PaliGemmaProcessor(images, tokenizer, tokenizer.chat_template)
    processor.save_pretrained(folder)
    config = transformers.PaliGemmaConfig(
        text_config=_TEXT | {"model_type": "gemma"},
        vision_config=_SIGLIP,
        projection_dim=128,
        image_token_index=_FIRST_SPECIAL,
    )
    return _save(folder, config), processor


def mllama(folder):
    """Cross-attention. The image token is beyond the output layer's vocabulary, as in the published models."""
    tokenizer = _tokenizer(folder, "<|image|>", {"image_token": "<|image|>"})
    images = transformers.MllamaImageProcessorPil(size=_SQUARE)
    processor = transformers.MllamaProcessor(images, tokenizer, tokenizer.chat_template)
    processor.save_pretrained(folder)
    vision = {"hidden_size": 32, "intermediate_size": 64, "attention_heads": 2, "image_size": 48, "patch_size": 16}
    depth = {"num_hidden_layers": 1, "num_global_layers": 1, "intermediate_layers_indices": [0]}
    config = transformers.MllamaConfig(
        text_config=DIMENSIONS | {"vocab_size": _FIRST_SPECIAL, "num_hidden_layers": 3, "cross_attention_layers": [1]},
        vision_config=vision | depth | {"vision_output_dim": 64},
        image_token_index=_FIRST_SPECIAL,
    )
    return _save(folder, config), processor


def _tokenizer(folder, mark, special_tokens):
    template = (
        "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{% for p in m.content %}"
        "{{ 'MARK' if p.type == 'image' else p.text }}{% endfor %}{% endfor %}[assistant]"
    )
    save_tokenizer(folder, template.replace("MARK", mark))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(special_tokens.values()), special_tokens=True)
    tokenizer.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=special_tokens)
    tokenizer.save_pretrained(folder)
    return tokenizer


def _save(folder, config):
    torch.manual_seed(0)
    config.tie_word_embeddings = False  # a tied model only repeats its last token
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    for parameter in model.parameters():  # so that attention is not uniform
        parameter.data += torch.randn_like(parameter) * (0.08 if parameter.ndim > 1 else 0.3)
        if parameter.numel() == 1:  # a gate, which starts shut
            parameter.data += 1.5
    model.save_pretrained(folder)
    return model.eval()
