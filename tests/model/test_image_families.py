"""M-RoPE with DeepStack, two-way attention, a prefix LM and cross-attention, judged by stock transformers."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from PIL import Image

import snugfit
from snugfit.architectures.dry_pass.model_spec import model_spec
from snugfit.architectures.meta_model import MetaModel
from snugfit.architectures.tiles import split_tiles
from snugfit.checkpoint.reader import Checkpoint
from snugfit.config.constants import PAGE_SIZE
from snugfit.engine.chat import Chat
from snugfit.model.layerwise import LayerwiseRunner
from snugfit.model.loader import LazyLoader
from snugfit.model.tokenizer import Tokenizer
from tests.helpers import vision_families
from tests.helpers.tiny import DIMENSIONS, edit_json
from tests.helpers.vision import ask, original_llava
from tests.helpers.vision_families import CHATS, chat, noise, stock_answer, worst_error

pytestmark = pytest.mark.slow

GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module", params=["qwen3_vl", "gemma3", "paligemma", "mllama"])
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model, processor = getattr(vision_families, request.param)(folder)
    answers = [stock_answer(model, processor, messages) for messages in CHATS]
    assert answers[0].tokens != answers[1].tokens, "the answer must depend on the image"
    return SimpleNamespace(name=request.param, folder=folder, answers=answers)


def prompt_logits(model, prompt):
    return model._engine.logits(prompt.tokens, prompt.multimodal_items, prompt.position_ids)


def test_two_images_give_transformers_logits_wherever_prefill_is_cut(family):
    model = snugfit.load(family.folder, dtype="float32")
    model._engine.scheduler.max_batched_tokens = 7
    expected = family.answers[0]
    assert worst_error(prompt_logits(model, model._prompts.chat(Chat(CHATS[0]))[0]), expected.logits) < 1e-4
    assert worst_error(model.logits(**expected.inputs)[0], expected.logits) < 1e-4


@pytest.mark.parametrize("words", ["", " and then" * 4])
def test_a_snapshot_is_taken_before_or_after_an_image_whose_tokens_see_each_other(tmp_path, words):
    reference, processor = vision_families.gemma3(tmp_path)
    messages = chat(noise(48, 48, seed=1), "")
    messages[0]["content"][2]["text"] = " and then" * 60
    messages[0]["content"][4]["text"] = words
    expected = stock_answer(reference, processor, messages)
    model = snugfit.load(tmp_path, dtype="float32")
    assert model._engine.scheduler.snapshots
    sequences = [model._chat_request(messages, GREEDY).sequence for _ in range(2)]
    model._engine.complete(sequences)
    assert sequences[1].num_cached_tokens > sequences[1].num_prompt_tokens - 4 * PAGE_SIZE
    assert sequences[0].answer == sequences[1].answer == expected.tokens


def test_requests_that_share_a_prefix_and_are_preempted_answer_as_transformers_does(family):
    model = snugfit.load(family.folder, dtype="float32", max_model_len=256)
    engine = model._engine
    assert model.chat(CHATS[0], **GREEDY).token_ids == family.answers[0].tokens
    sequences = [model._chat_request(messages, GREEDY).sequence for messages in CHATS]
    with engine.submitted(sequences):
        while len(sequences[1].answer) < 3:
            engine.step()
        engine.scheduler._preempt(sequences[1])
        answers = [list(engine.stream_tokens(sequence)) for sequence in sequences]
    assert answers == [answer.tokens for answer in family.answers]

    same, other_image, other_question = (sequence.num_cached_tokens for sequence in sequences)
    if family.name == "paligemma":
        assert same > other_image == other_question == 0
    elif family.name != "mllama":
        assert same > other_question > other_image > 0


def test_calibration_sees_what_transformers_computes(family):
    meta_model = MetaModel(Checkpoint(family.folder))
    loader = LazyLoader.of(meta_model, torch.device("cpu"))
    runner = LayerwiseRunner(loader, [Tokenizer(meta_model).encode_record(CHATS[0])])
    hidden = torch.empty(runner.tokens, runner.hidden_size)
    runner.embed(hidden)
    for index in range(len(meta_model.blocks)):
        hidden = runner.run(loader.block(index), index, runner.batches[0], hidden)
    assert (
        worst_error(runner.logits(runner.head_inputs(runner.batches[0], hidden, {})), family.answers[0].logits) < 1e-4
    )


def test_the_spec_says_how_images_are_attended_to_and_how_large_they_are(family):
    vision = model_spec(Checkpoint(family.folder)).vision
    expected = {
        "qwen3_vl": (False, False, False, 81, 3 * 128),
        "gemma3": (True, False, False, 38, 128),
        "paligemma": (True, True, False, 36, 128),
        "mllama": (False, False, True, 1, 128),
    }
    found = (vision.is_two_way, vision.is_prefix_lm, vision.has_cross_attention)
    assert (*found, vision.max_tokens, vision.feature_elements) == expected[family.name]


def test_a_prompt_that_is_encoded_as_a_whole_has_a_limit_of_images(family):
    prompts = snugfit.load(family.folder)._prompts
    header_only = noise(96, 64, seed=0)[:200]
    limit = {"paligemma": 16, "mllama": 4}.get(family.name)
    assert prompts.chat(Chat(ask(*[header_only] * (limit or 17))))[0].multimodal_items
    if limit:
        with pytest.raises(snugfit.InputError, match=f"has {limit + 1} images.*at most {limit}"):
            prompts.chat(Chat(ask(*[header_only] * (limit + 1))))


def test_the_keys_and_values_of_cross_attention_are_counted(tmp_path):
    model, processor = vision_families.mllama(tmp_path)
    inputs = processor(text="<|image|>" * 4 + "Hi", images=[[Image.new("RGB", (96, 96))] * 4], return_tensors="pt")
    layer = model(**inputs, use_cache=True).cache.layers[1]
    spec = model_spec(Checkpoint(tmp_path))
    counted = [spec.cross_attention_elements(block) for block in spec.blocks]
    assert counted == [0, layer.keys.numel() + layer.values.numel(), 0]


def test_tokens_that_end_an_images_rows_are_counted(tmp_path):
    vision = {"model_type": "pixtral", "num_hidden_layers": 1, "image_size": 224, "patch_size": 14}
    transformers.Mistral3Config(text_config=DIMENSIONS, vision_config=vision).save_pretrained(tmp_path)
    settings = {"image_processor_type": "PixtralImageProcessor", "patch_size": 14, "size": {"longest_edge": 224}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    assert snugfit.plan(tmp_path).image_tokens >= 8 * (8 + 1)


def test_two_way_images_cross_reused_sliding_window_pages(tmp_path):
    model, processor = vision_families.gemma3(tmp_path)
    messages = chat(noise(48, 48, seed=1), "Why?")
    messages[0]["content"][2]["text"] = " and then" * 58
    expected = stock_answer(model, processor, messages)
    model = snugfit.load(tmp_path, dtype="float32")
    assert 0 < model._engine.runner.sliding_pages_per_seq * PAGE_SIZE < len(expected.logits)
    assert worst_error(prompt_logits(model, model._prompts.chat(Chat(messages))[0]), expected.logits) < 1e-4
    assert worst_error(model.logits(**expected.inputs)[0], expected.logits) < 1e-4


def test_an_audio_encoder_is_not_counted(tmp_path):
    text = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 128, "vocab_size": 512}
    sections = {"text_config": text | {"hidden_size_per_layer_input": 0}, "vision_config": {"num_hidden_layers": 1}}
    transformers.Gemma4Config(**sections).save_pretrained(tmp_path / "deaf")
    transformers.Gemma4Config(**sections, audio_config={"num_hidden_layers": 1}).save_pretrained(tmp_path / "hearing")
    assert snugfit.plan(tmp_path / "hearing").parameters == snugfit.plan(tmp_path / "deaf").parameters


def test_too_many_images_are_refused_before_any_is_decoded(tmp_path):
    vision_families.gemma3(tmp_path)
    header_only = noise(96, 64, seed=0)[:200]
    with pytest.raises(snugfit.InputError, match="in 4 of its 500 images"):
        snugfit.load(tmp_path, max_model_len=128).chat(ask(*[header_only] * 500))


@pytest.mark.skipif(transformers.utils.is_torchvision_available(), reason="it is installed")
def test_a_processor_that_needs_torchvision_names_the_extra_and_text_works(tmp_path, image):
    vision_families.qwen3_vl(tmp_path)
    edit_json(tmp_path / "preprocessor_config.json", image_processor_type="Llama4ImageProcessor")
    edit_json(tmp_path / "preprocessor_config.json", processor_class="PixtralProcessor")
    model = snugfit.load(tmp_path)
    assert len(model.generate("Hi", **GREEDY).token_ids) == 6
    with pytest.raises(snugfit.InputError, match=r"pip install 'snugfit\[vision\]'"):
        model.chat(ask(image))


def test_one_token_may_stand_for_an_image_and_old_checkpoints_need_no_processor_config(tmp_path, out, image):
    snugfit.convert(original_llava(tmp_path / "llava"), out, format="bf16", allow_lossy=True, progress=False)
    processor = transformers.AutoProcessor.from_pretrained(out)
    inputs = processor(text="a<image>b", images=Image.open(image), return_tensors="pt")
    marked = processor.tokenizer("a<image>b").input_ids
    shutil.move(out / "processor_config.json", tmp_path)
    model = snugfit.load(out, dtype="float32")
    assert model.logits([marked], inputs["pixel_values"]).equal(model.logits(**inputs))
    assert len(model._prompts.text("a<image>b", [image]).tokens) == inputs["input_ids"].shape[1]


@pytest.mark.parametrize(
    ("shapes", "num_tiles"),
    [
        ([(3, 3, 8, 8)], 3),
        ([(1, 5, 3, 8, 8), (1, 5, 8, 8)], 5),
        ([(1, 2, 3, 8, 8), (1, 2)], 1),  # the size of the image says how its tiles lie
        ([(4, 12), (1, 3)], 1),  # patches, which attend to each other
    ],
)
def test_only_a_plain_batch_is_split_into_tiles(shapes, num_tiles):
    assert len(split_tiles(dict(enumerate(map(torch.zeros, shapes))))) == num_tiles
