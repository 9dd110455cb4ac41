import io
import json
import os
import re
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import snugfit
from snugfit.cli import main
from snugfit.cli.terminal import printable

ROOT = Path(__file__).parents[2]
HI = [{"role": "user", "content": "Hi"}]


def test_help_needs_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "snugfit", "compress", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--group-size" in result.stdout and "snugfit.cli" in result.stderr and "torch" not in result.stderr


@pytest.mark.slow
def test_each_command_prints_one_json_object_with_its_keys(cli, llama, out):
    done = cli(
        "compress", llama, out, "--scheme", "w8a16", "--group_size=64", "--samples", 4, "--seq_len", 80, "--json"
    )
    report = json.loads(done.out)
    assert (done.status, report["passed"], report["group_size"], report["calibration_tokens"]) == (0, True, 64, 320)
    assert {"kl", "top1", "bits_per_weight", "bytes", "seconds", "peak_memory_bytes", "resumed_layers"} < report.keys()
    assert "layer 1/2" in done.err and "left" in done.err and "in use" in done.err

    verdict = json.loads(cli("verify", out, "--against", llama, "--json").out)
    assert (verdict["passed"], verdict["problems"], verdict["top1"]) == (True, [], report["top1"])

    answer = json.loads(cli("run", out, "--max_tokens", 5, "--temperature", 0, "Hi", "--json").out)
    expected = snugfit.load(out).chat(HI, max_tokens=5)
    assert (answer["text"], answer["token_ids"]) == (expected.text, expected.token_ids)
    assert (answer["prompt_tokens"], answer["completion_tokens"]) == (21, 5) and answer["tokens_per_second"] > 0


def test_run_streams_the_answer_to_a_piped_prompt(cli, compressed, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n"))
    result = cli("run", compressed, "--max-tokens", 9)
    assert result.out == printable(snugfit.load(compressed).chat(HI, max_tokens=9)) + "\n"
    assert "9 tokens at" in result.err


def test_a_terminal_chat_remembers_until_it_is_cleared(cli, compressed, monkeypatch):
    lines = iter(["Hi", "", "Hi", "/clear", "x" * 2000, "Hi", "/exit"])
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr("builtins.input", lambda prompt: next(lines))
    result = cli("run", compressed, "--max-tokens", 3)
    first, second, third = map(int, re.findall(r"prompt of (\d+)", result.err))
    assert result.status == 0 and first == third < second
    assert "the context holds 1,024" in result.err


def test_an_error_is_a_few_lines_unless_debug_is_given(cli, tmp_path):
    result = cli("verify", tmp_path / "absent")
    assert (result.status, result.out) == (2, "")
    assert result.err.startswith("error: ") and "absent: no such folder" in result.err and "Traceback" not in result.err
    assert "no such folder" in json.loads(cli("verify", tmp_path / "absent", "--json").out)["error"]
    with pytest.raises(snugfit.InputError):
        cli("verify", tmp_path / "absent", "--debug")


def test_configs_and_a_template_saved_on_windows_give_the_same_answer(llama, source):
    for name in ("config.json", "generation_config.json", "chat_template.jinja"):
        path = source / name
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    clean = snugfit.load(llama).chat(HI, max_tokens=4)
    saved = snugfit.load(source).chat(HI, max_tokens=4)
    assert (saved.prompt_tokens, saved.token_ids) == (clean.prompt_tokens, clean.token_ids)


@pytest.mark.slow
def test_a_terminal_with_only_ascii_still_gets_the_result(llama):
    command = [sys.executable, "-m", "snugfit", "plan", llama]
    assert b"It fits" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})


def test_text_cannot_command_the_terminal():
    assert printable("a\x1b[2J\x9b\r\x07b\n\tc") == "a[2Jb\n\tc"


@pytest.mark.parametrize("command", main._COMMANDS)
def test_the_examples_in_each_help_parse(command, capsys):
    with pytest.raises(SystemExit):
        main.main([command, "--help"])
    examples = capsys.readouterr().out.split("examples:")[1].strip().splitlines()
    assert examples
    for line in examples:
        assert main._parse(shlex.split(line)[1:])["command"] == command


def test_models_and_prompts_are_not_taken_for_amounts_or_flags():
    options = main._parse(["--debug", "eval", "a", "--gpu-memory", "12", "9GiB", "7b", "--limit", "3", "13b"])
    assert (options["model"], options["gpu_memory"], options["debug"]) == (["a", "7b", "13b"], "12 9GiB", True)
    assert main._parse(["run", "model", "--", "--a_prompt"])["prompt"] == "--a_prompt"


def test_the_version_is_the_packages_and_bash_completes_commands_and_flags(capsys):
    for flags in ["--version"], ["--print-completion", "bash"]:
        with pytest.raises(SystemExit):
            main.main(flags)
    version, _, script = capsys.readouterr().out.partition("\n")
    assert version == f"snugfit {metadata.version('snugfit')}"
    for words, expected in ("co", "compress convert"), ("eval MODEL --ta", "--tasks"):
        typed = f"COMP_WORDS=(snugfit {words}); COMP_CWORD={len(words.split())}; _shtab_snugfit; echo ${{COMPREPLY[@]}}"
        assert subprocess.check_output(["bash", "-c", f"{script}\n{typed}"], text=True).strip() == expected


@pytest.mark.slow
def test_installing_with_no_compiler_says_what_to_install(tmp_path):
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, ROOT]
    failed = subprocess.run(command, env=os.environ | {"CXX": "absent"}, capture_output=True, text=True)
    assert failed.returncode and "sudo apt install g++" in failed.stdout + failed.stderr
