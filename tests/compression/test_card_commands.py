"""Each command on a model card, run as it is written. vLLM, LMDeploy and llama.cpp are not installed for the tests."""

import asyncio
import io
import re
import shlex
import shutil

import peft
import pytest
import requests
import transformers
from huggingface_hub import ModelCard

import snugfit
from snugfit.server import starting
from tests.helpers.lm_eval_tasks import local_gsm8k
from tests.helpers.tiny import QUICK, stock, write_jsonl
from tests.helpers.writable_hub import files_of, writable_hub  # noqa: F401

RTN = {"algorithm": "rtn", "progress": False}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def repeating_command(folder):
    return re.search(r"```(?:sh|python)\n(.*)\n```", (folder / "README.md").read_text())[1]


def assert_command_repeats_it(cli, out):
    program, *words = shlex.split(repeating_command(out))
    done = cli(*words)
    assert program == "snugfit" and done.status == 0, done.err
    assert_same_files(out)


def assert_same_files(out):
    again = files_of(out.parent / "OUT")
    assert {name for name, content in files_of(out).items() if content != again[name]} <= {"snugfit.json"}
    shutil.rmtree(out.parent / "OUT")


@pytest.fixture
def run_other_commands(cli, monkeypatch):
    """Runs the commands in a card's text, and returns their first words. MODEL and SOURCE are links."""

    class Server(starting.Server):
        async def main_loop(self):
            port = self.servers[0].sockets[0].getsockname()[1]
            body = {"prompt": "Hello", "max_tokens": 1}
            url = f"http://127.0.0.1:{port}/v1/completions"
            (await asyncio.to_thread(requests.post, url, json=body, timeout=60)).raise_for_status()

    bind = starting.bind
    monkeypatch.setattr(starting, "Server", Server)
    monkeypatch.setattr(starting, "bind", lambda host, _: bind(host, 0))  # the usual port may be taken

    def run(folder, source, skipped=()):
        for name, target in (("MODEL", folder), ("SOURCE", source)):
            (folder.parent / name).symlink_to(target)
        done = set()
        for command in re.findall(r"`((?:snugfit |transformers\.)[^`\n]+)`", (folder / "README.md").read_text()):
            if command.startswith("transformers"):
                assert eval(command)("Hello", max_new_tokens=2)[0]["generated_text"].startswith("Hello")
                done.add("transformers")
            elif (words := shlex.split(command)[1:])[0] not in skipped:
                monkeypatch.setattr("sys.stdin", io.StringIO("Hello"))
                result = cli(*words)
                assert result.status == 0, f"{command}: {result.err}"
                shutil.rmtree("OUT", ignore_errors=True)
                done.add(words[0])
        return done

    return run


@pytest.fixture
def brief(source):
    """Its answers end after a few tokens."""
    config = transformers.GenerationConfig.from_pretrained(source)
    config.max_new_tokens = 3
    config.save_pretrained(source)
    return source


@pytest.mark.slow
def test_the_card_of_an_uploaded_model_pins_the_commit_and_names_the_repository(
    writable_hub,  # noqa: F811
    brief,
    out,
    cli,
    run_other_commands,
):
    commit = writable_hub.add("owner/tiny", files_of(brief))
    snugfit.compress("owner/tiny", out, scheme="W8A16", push_to_hub="me/tiny", **RTN)
    writable_hub.add("owner/tiny", files_of(brief) | {"model.safetensors": b"a later mistake"})
    card = ModelCard.load(out / "README.md")
    assert (
        card.data.base_model == "owner/tiny" and f"from revision `{commit}`" in card.text and "MODEL" not in card.text
    )

    assert cli(*shlex.split(repeating_command(out))[1:]).status == 0
    assert (
        files_of(out.parent / "OUT")["model.safetensors"]
        == writable_hub.repositories["me/tiny"].files["model.safetensors"]
    )
    shutil.rmtree("OUT")
    assert run_other_commands(out, brief, skipped=["eval"]) == {"run", "serve", "convert", "transformers"}


@pytest.mark.slow
def test_the_card_of_a_gguf(brief, out, tmp_path, cli, monkeypatch, run_other_commands):
    local_gsm8k(tmp_path, monkeypatch)
    write_jsonl(tmp_path / "openai/gsm8k/test.jsonl", [{"question": "1 + 1?", "answer": "#### 2"}])
    snugfit.compress(brief, out, scheme="Q8_0", **RTN)
    assert_command_repeats_it(cli, out)
    assert run_other_commands(out, brief) == {"run", "serve", "eval"}
    assert (out / re.search(r"llama-server -m ([\w.]+)", (out / "README.md").read_text())[1]).is_file()


def test_the_card_of_an_adapter_names_its_base(writable_hub, llama, out, tmp_path, cli):  # noqa: F811
    commit = writable_hub.add("owner/tiny", files_of(llama))
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(stock(llama), config).save_pretrained(tmp_path / "adapter")
    snugfit.compress(tmp_path / "adapter", out, base_model="owner/tiny", scheme="W8A16", **RTN)
    card = ModelCard.load(out / "README.md")
    assert f"merged into `owner/tiny`, at revision `{commit}`" in card.text and str(tmp_path.parent) not in card.content
    assert (card.data.base_model, card.data.base_model_relation) == ("owner/tiny", "finetune")
    assert_command_repeats_it(cli, out)


def test_the_card_of_a_run_on_objects_has_the_call(llama, out):
    objects = {"model": stock(llama), "data": [f"{n} and {n} are {2 * n}. " * 9 for n in range(20)]}
    snugfit.compress(objects["model"], out, data=objects["data"], ignore=["o_proj"], **QUICK)
    assert eval(repeating_command(out), objects | {"snugfit": snugfit}).passed
    assert_same_files(out)
