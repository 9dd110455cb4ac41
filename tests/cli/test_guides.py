"""Each `sh` block of the guides, run on tiny models. The first block only sets variables, which the tests replace."""

import json
import re
import shlex
import shutil
import subprocess
import threading
from contextlib import nullcontext
from pathlib import Path
from string import Template

import pytest

import snugfit
from snugfit.server import starting
from snugfit.server.engine_loop import EngineLoop
from tests.helpers.device_maps import place_on
from tests.helpers.gpus import FakeGpus, fake_gpus
from tests.helpers.llava_controller import Controller
from tests.helpers.lm_eval_tasks import local_gsm8k
from tests.helpers.serving import eventually, mock_host
from tests.helpers.tiny import edit_json, make_model
from tests.helpers.vision import TILES, original_llava

GUIDES = Path(__file__).parents[2] / "docs/guides"


@pytest.fixture
def run_guide(cli, tmp_path, monkeypatch, image):
    """Runs a guide, and returns what each command printed. A server runs until the `curl` after it is answered."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    shutil.copy(image, "photo.png")

    def serve(words, request, until):
        answers = []

        class Server(starting.Server):
            def run(self, sockets):
                threading.Thread(target=self.ask, args=(sockets[0].getsockname()[1],)).start()
                super().run(sockets)

            def ask(self, port):
                try:
                    eventually(lambda: self.started and until())
                    curl = [re.sub(r"^http://127\.0\.0\.1:\d+", f"http://127.0.0.1:{port}", word) for word in request]
                    answers.append(subprocess.check_output([*curl, "--fail", "--noproxy", "*"], text=True))
                finally:
                    self.should_exit = True

        with monkeypatch.context() as patch:
            patch.setattr(starting, "Server", Server)
            done = cli(*words, "--port", 0)
            assert done.status == 0, done.err
        return json.loads(answers.pop())

    def run(guide, gpus=0, until=lambda: True, **variables):
        commands = _commands_of(guide, variables)
        printed = []
        if gpus:
            monkeypatch.setattr(EngineLoop, "_run", _with_fake_gpus(EngineLoop._run))
        with fake_gpus(monkeypatch, gpus, 24 * 2**30) if gpus else nullcontext():
            for program, *words in commands:
                assert program == "snugfit"
                if words[0] == "serve":
                    printed.append(serve(words, next(commands), until))
                else:
                    done = cli(*words)
                    assert done.status == 0, done.err
                    printed.append(done.out)
        return printed

    return run


def _commands_of(guide, variables):
    """Yields the words of each command after the first block, with the variables filled in."""
    assignments, *blocks = re.findall(r"```sh\n(.*?)```", (GUIDES / guide).read_text(), re.DOTALL)
    assert set(re.findall(r"^(\w+)=", assignments, re.MULTILINE)) == variables.keys()
    script = "".join(blocks).replace("\\\n", "")
    for line in Template(script).substitute(variables).splitlines():
        words = shlex.split(line, comments=True)
        if words:
            yield words


def _with_fake_gpus(run):
    def in_its_thread(self):
        with FakeGpus():
            run(self)

    return in_its_thread


@pytest.mark.slow
def test_a_bitsandbytes_llava_is_explained_converted_and_served_on_four_ranks(run_guide, shared):
    found, *_, answer = run_guide("bitsandbytes-llava.md", MODEL=shared / "checkpoints/llava_llama-bnb-nf4")
    assert "It cannot read bitsandbytes" in found and snugfit.inspect("for-vllm").engines["vllm"]["ok"]
    assert answer["usage"]["completion_tokens"]


def test_a_gptq_phi3_is_mended_for_vllm(run_guide, shared):
    before, _, after, verification = run_guide(
        "gptq-phi3.md", MODEL=shared / "checkpoints/phi3-gptq-8bit-descact-split"
    )
    assert "are stored split" in before and "It refuses desc_act" in before
    assert "vllm (0.36.0): yes" in after and verification.startswith("PASSED")


def test_a_llava_worker_spans_two_gpus(run_guide, tmp_path, monkeypatch):
    place_on(monkeypatch, ["cuda:0", "cuda:1"], {"embed_tokens": "cuda:0", "tower": "cuda:1", "lm_head": "cuda:1"})
    model = original_llava(tmp_path / "llava-v1.6-tiny", **TILES)
    controller = Controller()
    with mock_host(controller) as host:
        variables = {"MODEL": model, "CONTROLLER": f"http://{host}"}
        plan, status = run_guide("llava-34b-worker.md", gpus=2, until=lambda: controller.workers, **variables)
    assert plan.count("1 block,") == 2 and status["model_names"] == [model.name]


@pytest.mark.slow
def test_a_llava_runs_on_a_small_gpu(run_guide, shared, tmp_path, data):
    model = shutil.copytree(shared / "checkpoints/llava-bf16", tmp_path / "llava", copy_function=shutil.copyfile)
    text_config = json.loads((model / "config.json").read_text())["text_config"]
    edit_json(model / "config.json", text_config=text_config | {"max_position_embeddings": 1024})
    *_, fitted, answer = run_guide("llava-13b-on-7-gib.md", gpus=1, MODEL=model, DATA=data)
    assert "PASSED" in fitted and answer


@pytest.mark.slow
def test_a_model_is_compressed_under_a_memory_limit_scored_and_planned_for_vllm(run_guide, tmp_path, data, monkeypatch):
    local_gsm8k(tmp_path, monkeypatch)
    model = make_model(tmp_path / "model")
    estimate, made, scores, plan = run_guide("larger-than-memory.md", MODEL=model, DATA=data, PROBLEMS=2)
    assert "at most" in estimate and "PASSED" in made and "vllm serve w4a16" in plan
    assert "gsm8k exact_match, strict-match" in scores and "kept" in scores
    assert re.search(r"roughly [\d,]+ tokens a second", plan)


def test_every_link_in_the_docs_leads_somewhere():
    root = GUIDES.parents[1]
    for page in [*root.glob("*.md"), *root.glob("docs/**/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, page
