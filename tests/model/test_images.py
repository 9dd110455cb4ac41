"""LLaVA in transformers' layout and in the original one, judged by stock transformers with its own processor."""

import json
import shutil

import pytest
import torch
import transformers
from PIL import Image

import snugfit
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.reader import Checkpoint
from snugfit.model.tokenizer import Tokenizer
from tests.helpers.tiny import QUICK, edit_json, relative_error, stock
from tests.helpers.vision import TILES, ask, original_llava


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"image_aspect_ratio": "pad"}, {"projector": "linear"}, TILES])
def test_the_original_layout_answers_as_stock_transformers_does_once_converted(tmp_path, out, image, cli, settings):
    source = original_llava(tmp_path / "llava", **settings)
    assert not snugfit.inspect(source).engines["transformers"]["ok"]
    assert snugfit.convert(source, out, format="compressed-tensors").lossless
    assert snugfit.inspect(out).engines["vllm"]["ok"]
    assert not (out / "tower").exists()

    processor = transformers.AutoProcessor.from_pretrained(out)
    reference = stock(out)
    prompt = processor.apply_chat_template(ask(None), add_generation_prompt=True)
    assert prompt.endswith("human's questions. USER: <image>\nWhat is this? ASSISTANT:")
    inputs = processor(text=prompt, images=Image.open(image), return_tensors="pt")
    del inputs["attention_mask"]
    prompt_tokens = inputs["input_ids"].shape[1]
    for _ in range(8):
        next_token = reference(**inputs).logits[:, -1:].argmax(-1)
        inputs["input_ids"] = torch.cat([inputs["input_ids"], next_token], 1)
    for folder in (source, out):
        flags = ["--image", image, "--max-tokens", 8, "--dtype", "float32", "--json"]
        answer = json.loads(cli("run", folder, "What is this?", *flags).out)
        assert answer["prompt_tokens"] == prompt_tokens
        assert answer["token_ids"] == inputs["input_ids"][0, -8:].tolist()
    assert relative_error(snugfit.load(out, dtype="float32").logits(**inputs), reference(**inputs).logits) < 1e-4


def test_several_images_survive_chunked_prefill(tmp_path, image):
    model = snugfit.load(original_llava(tmp_path / "llava", **TILES), dtype="float32")
    chat = ask(image, Image.new("L", (9, 9)))
    whole = model.chat(chat, max_tokens=6).token_ids
    model._engine.scheduler.max_batched_tokens = 7
    assert model.chat(chat, max_tokens=6).token_ids == whole


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"model_type": "llava_mistral"}, "[INST] Hi [/INST] Yes </s>[INST] Go [/INST]"),
        (
            {"_name_or_path": "llava-llama-2-13b"},
            "natural language.\n<</SYS>>\n\nHi [/INST] Yes </s><s>[INST] Go [/INST]",
        ),
        ({}, "questions. USER: Hi ASSISTANT: Yes</s>USER: Go ASSISTANT:"),
    ],
)
def test_each_original_model_gets_its_conversation_format(tmp_path, settings, expected):
    source = original_llava(tmp_path / "llava")
    edit_json(source / "config.json", **settings)
    tokenizer = Tokenizer(MetaModel(Checkpoint(source)))
    chat = [{"role": role, "content": text} for role, text in (("user", "Hi"), ("assistant", "Yes"), ("user", "Go"))]
    ids = tokenizer.encode(tokenizer.render(chat, add_generation_prompt=True))
    assert tokenizer.backend.decode(ids).endswith(expected)


@pytest.mark.slow
def test_a_llava_is_compressed_with_its_vision_encoder_in_float_and_a_stale_ignore_list_does_no_harm(
    tmp_path, out, image, caplog
):
    snugfit.convert(original_llava(tmp_path / "llava"), tmp_path / "float", format="bf16", allow_lossy=True)
    assert snugfit.compress(tmp_path / "float", out, ignore="re:vision_model.*", **QUICK).passed
    assert "matches no layer" in caplog.text
    before = snugfit.load(out).chat(ask(image), max_tokens=4).token_ids
    config = json.loads((out / "config.json").read_text())["quantization_config"]
    edit_json(out / "config.json", quantization_config=config | {"ignore": ["re:old_prefix.*"]})
    assert snugfit.load(out).chat(ask(image), max_tokens=4).token_ids == before
    found = snugfit.inspect(out)
    assert "re:old_prefix.*" in found.warnings[0]
    assert "ignore list does not name" in found.engines["vllm"]["reason"]
    assert snugfit.convert(out, tmp_path / "mended", engine="vllm").lossless
    assert not snugfit.inspect(tmp_path / "mended").warnings
    snugfit.convert(tmp_path / "float", tmp_path / "fp8", format="fp8", allow_lossy=True)
    assert '"multi_modal_projector.linear_1"' in (tmp_path / "fp8/config.json").read_text()


@pytest.mark.slow
def test_bad_images_and_missing_parts_are_named(tmp_path, llama, image, cli):
    source = original_llava(tmp_path / "llava")
    assert "config.json cannot be read" in cli("run", source, "Hi", "--image", source / "config.json").err
    assert "absent.png: no such file" in cli("run", source, "Hi", "--image", "absent.png").err
    assert "text only" in cli("run", llama, "Hi", "--image", image).err
    with pytest.raises(snugfit.InputError, match="marks 2 places"):
        snugfit.load(source)._prompts.text("<image><image>", [image])
    (source / "mm_projector.bin").unlink()
    assert "multi_modal_projector.linear_1.weight is missing" in cli("run", source, "Hi").err
    shutil.move(source / "tower", tmp_path / "tower")
    edit_json(source / "config.json", mm_vision_tower="../tower")
    assert "outside the model's folder" in cli("run", source, "Hi").err
