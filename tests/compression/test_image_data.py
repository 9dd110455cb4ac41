"""Images in calibration data, and SmolVLM's tiles."""

import base64
import json

import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers
from PIL import Image

import snugfit
from snugfit.data import read_records
from snugfit.model.images import open_image
from tests.helpers.tiny import (
    DIMENSIONS,
    QUICK,
    edit_tensors,
    relative_error,
    save_tokenizer,
    stock,
    tensors_of,
    write_jsonl,
)

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{% for p in m.content %}"
    "{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
MARKS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
MARKS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smolvlm")
    save_tokenizer(folder, TEMPLATE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(MARKS, special_tokens=True)
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=TEMPLATE).save_pretrained(folder)
    vision_encoder = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config=DIMENSIONS | {"model_type": "llama", "vocab_size": 272},
        vision_config=vision_encoder | {"image_size": 32, "patch_size": 8},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture
def album(tmp_path):
    (tmp_path / "images").mkdir()
    for n in range(12):
        Image.effect_mandelbrot((40 + 4 * n, 60), (-2, -1, n / 9, 1), 50).save(tmp_path / f"images/{n}.png")
    turns = [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "A fractal, in grey."}]
    return write_jsonl(
        tmp_path / "album.jsonl", [{"image": f"images/{n}.png", "conversations": turns} for n in range(12)]
    )


@pytest.mark.slow
@pytest.mark.parametrize("vision_encoder_too", [False, True])
def test_a_vlm_is_calibrated_on_images_and_answers_as_stock_transformers_does(smolvlm, out, album, vision_encoder_too):
    report = snugfit.compress(smolvlm, out, data=album, quantize_vision=vision_encoder_too, **QUICK)
    assert report.passed and report.calibration_tokens > 8 * 60
    packed_vision = [name for name in tensors_of(out) if "_packed" in name and "text_model" not in name]
    assert len(packed_vision) == (7 if vision_encoder_too else 0)

    image = album.with_name("images") / "3.png"
    processor = transformers.AutoProcessor.from_pretrained(out)
    chat = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "What?"}]}]
    prompt = processor.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    inputs = processor(text=prompt, images=[Image.open(image)], return_tensors="pt", add_special_tokens=False)
    model = snugfit.load(out, dtype="float32")
    expected = stock(out)(**inputs).logits
    assert relative_error(model.logits(inputs["input_ids"], inputs["pixel_values"]), expected) < 1e-4
    answer = model.chat(chat, max_tokens=1, temperature=0)
    assert (answer.prompt_tokens, answer.token_ids) == (expected.shape[1], [expected[0, -1].argmax().item()])


def test_a_step_encodes_one_tile_and_cached_tiles_are_not_encoded_again(smolvlm):
    model = snugfit.load(smolvlm)
    engine = model._engine
    step = engine.step
    encode_images = engine.encode_images
    tiles_by_step = []

    def counting_step():
        tiles_by_step.append(0)
        return step()

    def counting_encode(inputs, adapter):
        tiles_by_step[-1] += inputs["pixel_values"].shape[1]
        return encode_images(inputs, adapter)

    engine.step = counting_step
    engine.encode_images = counting_encode
    image = Image.effect_noise((60, 60), 50)
    for question in ("What is this? " * 4, "What is this? " * 4 + "Why?"):
        content = [{"type": "image", "image": image}, {"type": "text", "text": question}]
        model.chat([{"role": "user", "content": content}], max_tokens=1)
        assert (sum(tiles_by_step), max(tiles_by_step)) == (5, 1)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "I;16"])
def test_an_image_is_read_as_a_page_shows_it(tmp_path, mode):
    image = Image.new(mode, (2, 1))
    if mode == "P":
        image.putpalette([0, 0, 0, 100, 100, 100])
    image.putpixel((1, 0), {"RGBA": (100, 100, 100, 255), "LA": (100, 255), "P": 1, "I;16": 25700}[mode])
    if mode == "I;16":
        image.putpixel((0, 0), 65535)
    options = {"transparency": 0} if mode == "P" else {}
    image.save(tmp_path / "a.png", **options)
    assert open_image(tmp_path / "a.png").tobytes() == bytes([255] * 3 + [100] * 3)


def test_a_vlm_is_compressed_on_text_alone(smolvlm, out, data):
    assert snugfit.compress(smolvlm, out, data=data, **QUICK).passed


def test_verification_fails_a_spoiled_vision_encoder(smolvlm, out):
    assert snugfit.compress(smolvlm, out, group_size=32, quantize_vision=True, algorithm="rtn", progress=False).passed
    (out / "snugfit.json").unlink()
    edit_tensors(out, lambda tensors: tensors["model.connector.modality_projection.proj.weight_scale"].neg_())
    problems = snugfit.verify(out, against=smolvlm, progress=False).problems
    assert "modality_projection.proj.weight differs" in problems[0] and "vision encoder's output" in problems[1]


@pytest.mark.slow
def test_the_images_shape_the_weights(smolvlm, out, album, tmp_path):
    snugfit.compress(smolvlm, out, data=album, **QUICK)
    for path in (tmp_path / "images").iterdir():
        Image.open(path).rotate(180).save(path)
    snugfit.compress(smolvlm, tmp_path / "turned", data=album, **QUICK)
    assert (out / "model.safetensors").read_bytes() != (tmp_path / "turned/model.safetensors").read_bytes()


def test_a_text_model_leaves_images_out_and_says_so(llama, out, album, caplog):
    assert snugfit.compress(llama, out, data=album, **QUICK).passed and "images are left out" in caplog.text


@pytest.mark.parametrize(
    ("image", "message"), [("absent.png", "absent.png cannot be read"), ("https://example.com/a.png", "is not fetched")]
)
def test_an_image_that_is_not_there_is_named_before_any_work(
    smolvlm, out, tmp_path, fails_before_output, image, message
):
    with pytest.raises(snugfit.InputError, match=message):
        snugfit.compress(smolvlm, out, data=write_jsonl(tmp_path / "d.jsonl", [{"image": image, "caption": "A cat."}]))


def test_each_way_of_giving_an_image_reads_as_the_same_chat(tmp_path):
    def chat(image):
        question = [image, {"type": "text", "text": "Q"}]
        return [
            {"role": "user", "content": question},
            {"role": "assistant", "content": [{"type": "text", "text": "A"}]},
        ]

    by_path = [
        {"messages": chat({"type": "image", "image": "a.png"})},
        {"messages": chat({"type": "image"}), "images": ["a.png"]},
        {"Image": "a.png", "conversations": [{"from": "human", "value": "<image>\nQ"}, {"from": "gpt", "value": "A"}]},
        {"image": "a.png", "question": "Q", "answer": "A"},
    ]
    expected = chat({"type": "image", "image": str(tmp_path / "a.png")})
    assert list(read_records(write_jsonl(tmp_path / "d.jsonl", by_path))) == [expected] * 4

    url = "data:image/png;base64," + base64.b64encode(b"bytes").decode()
    (tmp_path / "d.json").write_text(json.dumps(chat({"type": "image_url", "image_url": {"url": url}})))
    rows = [{"image": {"bytes": b"bytes", "path": None}, "question": "Q", "answer": "A"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "d.parquet")
    for name in ("d.json", "d.parquet"):
        assert list(read_records(tmp_path / name)) == [chat({"type": "image", "image": b"bytes"})]
    with pytest.raises(snugfit.InputError, match="line 1: the chat marks 1 places for images, and the record has 2"):
        list(read_records(write_jsonl(tmp_path / "d.jsonl", [by_path[1] | {"images": ["a.png", "b.png"]}])))
