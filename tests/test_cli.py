import io
import json
import subprocess
import sys

import pytest

import snugfit
from snugfit.cli.terminal import printable

HI = [{"role": "user", "content": "Hi"}]


def test_help_needs_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "snugfit", "compress", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--group-size" in result.stdout and "snugfit.cli" in result.stderr and "torch" not in result.stderr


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
    first, second, third = (
        int(line.split("prompt of ")[1].split()[0]) for line in result.err.splitlines() if "[" in line
    )
    assert result.status == 0 and first == third < second
    assert "the context holds 1,024" in result.err


def test_an_error_is_a_few_lines_unless_debug_is_given(cli, tmp_path):
    result = cli("verify", tmp_path / "absent")
    assert (result.status, result.out) == (2, "")
    assert result.err.startswith("error: ") and "absent: no such folder" in result.err and "Traceback" not in result.err
    assert "no such folder" in json.loads(cli("verify", tmp_path / "absent", "--json").out)["error"]
    with pytest.raises(snugfit.InputError):
        cli("verify", tmp_path / "absent", "--debug")


def test_text_cannot_command_the_terminal():
    assert printable("a\x1b[2J\x9b\r\x07b\n\tc") == "a[2Jb\n\tc"
