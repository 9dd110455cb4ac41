"""A request's `model` chooses its adapter, on every API."""

import json

import openai
import pytest
import torch
import transformers

from tests.helpers.adapters import make_adapter
from tests.helpers.serving import in_thread
from tests.helpers.tiny import make_model, save_tokenizer, stock

CHAT = [{"role": "user", "content": "Which one are you?"}]


def test_each_api_answers_as_the_adapter_that_is_named(tmp_path):
    llama = make_model(tmp_path / "base", noise=3.0)
    models = {
        "m": stock(llama),
        "a": make_adapter(llama, tmp_path / "a"),
        "b": make_adapter(llama, tmp_path / "b", seed=1),
    }
    save_tokenizer(tmp_path / "a")
    save_tokenizer(tmp_path / "b", template="<s>Q: {{ messages[0].content }} A:")
    given = [f"a={tmp_path / 'a'}", json.dumps({"name": "b", "path": str(tmp_path / "b"), "base_model_name": "m"})]
    with in_thread(llama, dtype="float32", lora_modules=given) as api:
        assert [(card.id, card.parent) for card in api.client.models.list()] == [("m", None), ("a", "m"), ("b", "m")]
        assert api.service.models["a"].tokenizer is api.service.tokenizer
        texts = set()
        for name, model in models.items():
            tokenizer = transformers.AutoTokenizer.from_pretrained(llama if name == "m" else tmp_path / name)
            ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
            tokens = model.generate(input_ids=torch.tensor([ids]), max_new_tokens=8, do_sample=False)[0, len(ids) :]
            text = tokenizer.decode(tokens, skip_special_tokens=True)
            texts.add(text)

            chat = api.client.chat.completions.create(model=name, messages=CHAT, max_tokens=8, temperature=0)
            assert (chat.model, chat.choices[0].message.content) == (name, text)
            completion = api.client.completions.create(model=name, prompt=ids, max_tokens=8, temperature=0)
            assert (completion.model, completion.choices[0].text) == (name, text)
            response = api.client.responses.create(model=name, input=CHAT, max_output_tokens=8, temperature=0)
            assert (response.model, response.output_text) == (name, text)
            greedy = {"temperature": 0}
            message = api.anthropic.messages.create(model=name, messages=CHAT, max_tokens=8, extra_body=greedy)
            assert (message.model, message.content[0].text) == (name, text)
            assert api.post("/tokenize", model=name, messages=CHAT).json()["tokens"] == ids
        assert len(texts) == 3
        with pytest.raises(openai.NotFoundError, match="m, a, b are"):
            api.client.completions.create(model="c", prompt="Hi")


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        (["path"], "give NAME=PATH"),
        (["a=x", "a=y"], "the name a twice"),
        (['{"name": "a"'], "not valid JSON"),
        (['{"name": "a", "path": "x", "is_3d_lora_weight": true}'], "is_3d_lora_weight is not supported"),
        (["m=x"], "the model's own name"),
    ],
)
def test_bad_lora_modules_are_named(cli, llama, modules, message):
    peers = ["--enable-lora", "--max-lora-rank", 64, "--max-loras", 4, "--max-cpu-loras", 4]
    refused = cli("serve", llama, "--served-model-name", "m", *peers, "--lora-modules", *modules)
    assert refused.status == 2
    assert message in refused.err
