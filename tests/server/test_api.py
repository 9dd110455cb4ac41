"""OpenAI's API through the official client, with stock transformers as the judge of numbers."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import pre_tokenizers

from tests.helpers.serving import in_thread, showing
from tests.helpers.tiny import BOS, EOS, TEMPLATE, edit_json, random_ids, save_tokenizer, stock, stock_logits
from tests.helpers.vision import original_llava

ENDLESS = {"extra_body": {"ignore_eos": True}}
LETTERS = {"logit_bias": {str(token): 100 for token in range(68, 94)}}  # a to z
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY | {"additionalProperties": False}}}


@pytest.fixture(scope="module")
def api(compressed):
    with in_thread(compressed, dtype="float32") as api:
        yield api


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    with in_thread(original_llava(tmp_path_factory.mktemp("llava")), dtype="float32") as api:
        yield api


def text_of(stream):
    return "".join(choice.delta.content or "" for chunk in stream for choice in chunk.choices)


def test_a_chat_is_answered_as_stock_transformers_answers_it_whole_and_streamed(api, compressed):
    tokenizer = transformers.AutoTokenizer.from_pretrained(compressed)
    chat = [{"role": "user", "content": "Héllo"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    tokens = stock(compressed).generate(torch.tensor([ids]), max_new_tokens=30, do_sample=False)[0, len(ids) :]
    whole = api.chat(chat, max_completion_tokens=30)
    assert whole.choices[0].message.content == tokenizer.decode(tokens, skip_special_tokens=True)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(ids), len(tokens))
    chunks = list(api.chat(chat, max_tokens=30, stream=True, stream_options={"include_usage": True}))
    assert text_of(chunks) == whole.choices[0].message.content and chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-2].choices[0].finish_reason == whole.choices[0].finish_reason
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], whole.usage.total_tokens)
    assert api.post("/tokenize", messages=chat).json()["tokens"] == ids
    assert api.post("/detokenize", tokens=ids).json()["prompt"] == tokenizer.decode(ids)
    assert [model.id for model in api.client.models.list()] == [api.client.models.retrieve("m").id] == ["m"]


def test_a_prompt_of_ids_is_scored_as_lm_eval_asks_even_when_it_is_cached(api, compressed):
    ids = random_ids(700)
    expected = stock_logits(compressed, ids)[0].log_softmax(-1)
    for _ in range(2):
        scores = api.complete(ids.tolist(), max_tokens=1, echo=True, logprobs=1).choices[0].logprobs
        prompt_logprobs = expected[:-1].gather(1, ids[0, 1:, None])[:, 0].tolist()
        assert scores.token_logprobs == pytest.approx([None, *prompt_logprobs, expected[-1].max().item()], abs=1e-3)
        assert [max(top.values()) for top in scores.top_logprobs[1:]] == pytest.approx(expected.amax(1), abs=1e-3)
    listed = api.post("/v1/completions", prompt=ids[0, :9].tolist(), max_tokens=0, prompt_logprobs=2).json()
    entry = listed["choices"][0]["prompt_logprobs"][5][str(ids[0, 5].item())]
    assert entry["rank"] == 1 + (expected[4] > expected[4, ids[0, 5]]).sum()


def test_an_answers_scores_spell_it(api):
    choice = api.chat("Hi", max_tokens=20, logprobs=True, top_logprobs=3, temperature=1, seed=0).choices[0]
    entries = [entry for entry in choice.logprobs.content if not entry.token.startswith("<") or entry.token == "<"]
    assert bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace") == choice.message.content
    assert all(len(entry.top_logprobs) == 3 and entry.logprob <= entry.top_logprobs[0].logprob for entry in entries)


def test_the_token_of_the_byte_ff_has_its_byte(api):
    token = 4 + sorted(pre_tokenizers.ByteLevel.alphabet()).index("\xff")
    choice = api.chat("Hi", max_tokens=1, logprobs=True, logit_bias={token: 100}).choices[0]
    assert choice.logprobs.content[0].bytes == [0xFF]


def test_offsets_point_into_the_echoed_text(api):
    for extra, offsets in (({}, [0, 0, 1, 2]), ({"add_special_tokens": False}, [0, 1, 2])):
        choice = api.complete("ab", max_tokens=1, echo=True, logprobs=0, extra_body=extra).choices[0]
        assert choice.logprobs.text_offset == offsets


def test_a_seed_repeats_and_choices_differ(api):
    def texts(seed):
        return [c.text for c in api.complete(["a", "b"], n=3, seed=seed, temperature=1, **ENDLESS).choices]

    assert texts(1) == texts(1) != texts(2) and len(set(texts(1))) == 6


def test_stop_strings_and_tokens_end_an_answer(api):
    options = LETTERS | {"max_tokens": 30, "temperature": 1, "seed": 3}
    text = api.chat("Hi", **options).choices[0].message.content
    stopped = api.chat("Hi", stop=["?!", text[9:13]], **options).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (text[:9], "stop")
    assert text_of(api.chat("Hi", stop=text[9:13], stream=True, **options)) == text[:9]
    assert text_of(api.chat("Hi", stop=text[-2:] + "?", stream=True, **options)) == text
    ending = {"logit_bias": {str(EOS): 100}, "max_tokens": 9}
    counts = [
        api.complete("a", **ending, extra_body=extra).usage.completion_tokens
        for extra in ({}, {"min_tokens": 4}, {"ignore_eos": True})
    ]
    assert counts == [1, 5, 9]


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "special_tokens_map.json"])
def test_an_end_token_in_any_file_counts(source, file):
    if file == "special_tokens_map.json":
        (source / file).write_text('{"eos_token": {"content": "<unk>"}}')
    else:
        edit_json(source / file, eos_token_id=3)
    with in_thread(source) as api:
        assert [api.complete("a", logit_bias={token: 100}).usage.completion_tokens for token in "234"] == [1, 1, 16]


@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE.removeprefix("{{ bos_token }}")])
def test_every_path_has_one_start_token(source, llava, template):
    save_tokenizer(source, template)
    with in_thread(source) as api:
        bodies = [{"messages": [{"role": "user", "content": "Hi"}]}, {"prompt": "Hi"}, {"prompt": "<s>Hi"}]
        prompts = [api.post("/tokenize", **body).json()["tokens"] for body in bodies]
    image = [{"role": "user", "content": showing(Image.new("RGB", (9, 9)))}]
    prompts.append(llava.post("/tokenize", messages=image).json()["tokens"])
    assert [(tokens[0], tokens.count(BOS)) for tokens in prompts] == [(BOS, 1)] * 4


def test_answers_keep_to_a_schema(api):
    schema = CITY | {"additionalProperties": False}
    schema["properties"] = schema["properties"] | {"days": {"type": "integer", "minimum": 3, "maximum": 40}}
    wanted = {"type": "json_schema", "json_schema": {"name": "trip", "schema": schema}}
    for choice in api.chat("Hi", response_format=wanted, n=48, temperature=1, seed=0).choices:
        jsonschema.validate(json.loads(choice.message.content), schema)
        assert choice.finish_reason == "stop"
    with pytest.raises(openai.BadRequestError, match="schema"):
        api.chat("Hi", extra_body={"guided_json": {"type": "string", "pattern": "("}})


@pytest.mark.slow
@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_forced_call_comes_back_as_one_and_its_result_reaches_the_model(api, tool_choice):
    choice = api.chat("Hi", tools=[WEATHER], tool_choice=tool_choice).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    jsonschema.validate(json.loads(call.function.arguments), CITY)
    asked = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
    with api.client.chat.completions.stream(**asked, tools=[WEATHER], tool_choice=tool_choice) as stream:
        streamed = stream.get_final_completion().choices[0].message
        assert streamed.tool_calls[0].function.arguments == call.function.arguments
    chat = [*asked["messages"], choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "9C"}]
    tokens = api.post("/tokenize", messages=chat, tools=[WEATHER]).json()["tokens"]
    prompt = api.post("/detokenize", tokens=tokens).json()["prompt"]
    assert prompt.count('"weather"') == 2 and "9C" in prompt


def test_the_prefix_cache_knows_images_and_salts_apart(llava):
    def ask(*colours, **options):
        parts = showing(*(Image.new("RGB", (20, 20), colour) for colour in colours), text="Describe it. " * 9)
        answer = llava.chat(parts, max_tokens=1, logprobs=True, **options)
        return answer.usage.prompt_tokens_details.cached_tokens, answer.choices[0].logprobs.content[0].logprob

    _, red = ask("red", "white")
    cached_again, red_again = ask("red", "white")
    cached_blue, blue = ask("red", "blue")
    assert red_again == pytest.approx(red, abs=1e-5)
    assert blue != pytest.approx(red, abs=1e-4)
    assert 0 < cached_blue < cached_again
    assert ask("red", "blue", extra_body={"cache_salt": "mine"}) == (0, pytest.approx(blue, abs=1e-5))


@pytest.mark.slow
def test_a_full_batch_in_a_full_cache_answers_as_each_does_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("snugfit.planner.spare_memory._SHARED_MACHINE_FRACTION", 0)
    asked = []
    for n in range(12):
        images = [Image.new("RGB", (9, 9), (n * 20, 0, 0))] * (n % 3)
        asked.append(showing(*images, text=f"{n} " * n))
    with in_thread(original_llava(tmp_path), dtype="float32", max_model_len=512) as api, ThreadPoolExecutor(12) as pool:

        def tokens(parts):
            choice = api.chat(parts, max_tokens=90, logprobs=True, **ENDLESS).choices[0]
            return [entry.bytes for entry in choice.logprobs.content]

        assert list(pool.map(tokens, asked)) == list(map(tokens, asked))
        assert api.metric("num_preemptions_total") > 0 and api.is_idle()
        assert (api.metric("generation_tokens_total"), api.metric("request_success_total")) == (24 * 90, 24)
