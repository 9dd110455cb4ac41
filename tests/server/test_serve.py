"""`snugfit serve` as a process: real models, peers' flags, signals and ranks."""

import json
import signal
import socket

import openai
import psutil
import pydantic
import pytest
import transformers
from PIL import Image, ImageDraw

import snugfit
from tests.helpers.serving import as_process, showing

ON_ANY_PORT = ("--port", 0, "--served-model-name", "m")


class Capital(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)


@pytest.mark.download
def test_the_official_client_talks_to_a_compressed_smollm2(cli, out):
    done = cli("compress", "HuggingFaceTB/SmolLM2-135M-Instruct", out, "--scheme", "W8A16", "--algorithm", "rtn")
    assert done.status == 0 and "PASSED" in done.out and "groups of 64 are used" in done.err
    assert "Paris" in cli("run", out, "What is the capital of France?", "--max-tokens", 20).out
    flags = ["--api-key", "key", "--max-model-len", 1024, "--enforce-eager", "--quantization", "compressed-tensors"]
    with as_process("--model", out, *ON_ANY_PORT, *flags, key="key") as api:
        assert api.url.startswith("http://127.0.0.1:")
        question = [{"role": "user", "content": "What is the capital of France?"}]
        choice = api.chat(question).choices[0]
        assert "Paris" in choice.message.content and choice.finish_reason == "stop"
        streamed = "".join(chunk.choices[0].delta.content for chunk in api.chat(question, stream=True))
        assert streamed == choice.message.content
        assert api.complete("One, two, three,", max_tokens=1).choices[0].text == " four"
        parsed = api.client.chat.completions.parse(model="m", messages=question, response_format=Capital, temperature=0)
        assert "Paris" in parsed.choices[0].message.parsed.city


@pytest.mark.download
def test_the_official_client_shows_a_compressed_smolvlm_images(out):
    assert snugfit.compress("HuggingFaceTB/SmolVLM-256M-Instruct", out, scheme="W8A16", algorithm="rtn").passed
    processor = transformers.AutoProcessor.from_pretrained(out)
    strip = Image.new("RGB", (800, 190), "white")  # few tiles
    ImageDraw.Draw(strip).ellipse((320, 15, 480, 175), "red")
    with as_process(out, *ON_ANY_PORT, "--max-model-len", 4096) as api:
        answer = api.chat(showing(strip, text="What colour is the circle?"), max_tokens=12)
        assert "red" in answer.choices[0].message.content.lower()
        images = [strip, Image.new("RGB", (300, 420))]
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "image"}, {"type": "text", "text": "Hi"}]}]
        expected = processor(text=processor.apply_chat_template(chat, add_generation_prompt=True), images=images)
        tokens = api.post("/tokenize", messages=[{"role": "user", "content": showing(*images, text="Hi")}])
        assert tokens.json()["tokens"] == list(expected["input_ids"][0])


@pytest.mark.slow
def test_sigterm_lets_an_open_answer_end(compressed):
    flags = ["--server-port", 0, "--model-name", "m", "--session-len", 1000]
    flags += ["--chat-template", "{{ messages[0].content }}"]
    with as_process(compressed, *flags) as api:
        options = {"stream": True, "stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
        stream = api.chat("Hi", n=8, **options)
        api.process.send_signal(signal.SIGTERM)
        usage = list(stream)[-1].usage
        assert (usage.prompt_tokens, usage.completion_tokens, api.process.wait(60)) == (3, 8 * 997, 0)


@pytest.mark.slow
def test_two_ranks_answer_as_one_and_the_server_exits_when_one_dies(compressed):
    expected = snugfit.load(compressed, dtype="float32").generate("abc", max_tokens=16)
    with as_process(compressed, *ON_ANY_PORT, "-tp", 2, "--dtype", "float32") as api:
        assert api.complete("abc").choices[0].text == expected
        (rank,) = psutil.Process(api.process.pid).children()
        stream = api.complete("abc", n=16, max_tokens=900, stream=True, extra_body={"ignore_eos": True})
        rank.kill()
        with pytest.raises(openai.APIError, match=r"The engine has stopped: .*[Rr]ank"):
            list(stream)
        assert api.process.wait(60) == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--quantization", "awq"], "the checkpoint is compressed-tensors"),
        (["--model", "other"], "Give one MODEL"),
        (["--chat-template", "absent.jinja"], "No such file"),
        (["--chat-template", "{% if"], "template"),
        (["--controller", "21001"], "give a URL"),
        (["--api-key", ""], "empty"),
        (["--allowed-origins", "[http://localhost:3000]"], "not a JSON list"),
        (["--allowed-origins", "[3000]"], "give a scheme and a host"),
        (["--allowed-origins", "localhost:3000"], "give a scheme and a host"),
        (["--allowed-origins", "https://a.example/chat"], "give a scheme and a host"),
        (["--cpu-memory", "1MiB"], "does not fit"),
    ],
)
def test_flags_that_cannot_work_are_refused(cli, compressed, flags, words):
    result = cli("serve", compressed, "--port", 0, *flags, "--json")
    assert result.status and words in json.loads(result.out)["error"]


def test_a_taken_port_is_named_before_the_model_loads(cli, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in cli("serve", tmp_path, "--port", taken.getsockname()[1]).err
