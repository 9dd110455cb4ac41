"""LLaVA's worker protocol. The fields are those of llava/serve/controller.py and gradio_web_server.py."""

import base64
import json

import pytest
import requests
from PIL import Image

import snugfit
from snugfit.server import llava
from tests.helpers.llava_controller import Controller
from tests.helpers.serving import as_process, encoded, eventually, in_thread, mock_host
from tests.helpers.vision import original_llava


def chunks(worker, **body):
    response = requests.post(f"{worker}/worker_generate_stream", json=body, stream=True, timeout=60)
    return [json.loads(chunk) for chunk in response.iter_lines(delimiter=b"\0") if chunk]


@pytest.mark.slow
def test_a_worker_registers_and_streams_all_the_text_so_far(tmp_path):
    model = original_llava(tmp_path / "llava-v1.5-tiny")
    image = Image.new("RGB", (30, 20), "red")
    chat = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "What?"}]}]
    direct = snugfit.load(model, dtype="float32")
    prompt = direct._prompts.tokenizer.render(chat, add_generation_prompt=True)
    flags = ["--model-path", model, "--port", 0, "--dtype", "float32"]
    controller = Controller()
    with (
        mock_host(controller) as host,
        as_process(*flags, "--controller-address", f"http://{host}") as api,
    ):
        eventually(lambda: controller.workers)
        status = {"model_names": ["llava-v1.5-tiny"], "speed": 1, "queue_length": 0}
        assert controller.workers == {api.url: status} and api.post("/worker_get_status").json() == status
        body = {"model": "llava-v1.5-tiny", "prompt": prompt, "temperature": 0.0, "top_p": 0.7, "stop": "</s>"}
        sent = chunks(api.url, **body, max_new_tokens=12, images=[base64.b64encode(encoded(image, "BMP")).decode()])
        assert sent[-1] == {"text": prompt + direct.chat(chat, max_tokens=12), "error_code": 0}
        assert all(sent[-1]["text"].startswith(chunk["text"]) for chunk in sent)
        (error,) = chunks(api.url, **body, images=[base64.b64encode(encoded(image)).decode()] * 2)
        assert error["error_code"] == 1 and "2 images" in error["text"]


@pytest.mark.parametrize("outage", [False, True])
def test_it_registers_again_when_the_controller_has_restarted(compressed, monkeypatch, outage):
    monkeypatch.setattr(llava, "HEARTBEAT_SECONDS", 0.05)
    controller = Controller()
    failures = []

    def answer(path, body):
        return (failures.pop(), {}, b"") if failures else controller(path, body)

    with mock_host(answer) as host, in_thread(compressed) as api:
        heartbeat = llava.Heartbeat(api.service, f"http://{host}/", api.url)
        heartbeat.start()
        eventually(lambda: len(controller.beats) > 1)
        if outage:
            failures += [502] * 3
        controller.workers.clear()
        eventually(lambda: controller.workers)
        heartbeat.stopping.set()
        heartbeat.join()
    assert list(controller.workers) == [api.url] and not failures
