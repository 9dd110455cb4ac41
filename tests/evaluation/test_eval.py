"""`eval`, judged by stock transformers and by lm-eval's own back end."""

import json
import math
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import snugfit
from snugfit.engine.loading import open_meta_model
from snugfit.evaluation.comparison.predictions import TokenMetric
from snugfit.evaluation.verification.text import data_windows
from tests.helpers.lm_eval_tasks import local_gsm8k
from tests.helpers.tiny import QUICK, make_model, save_tokenizer, stock, write_jsonl
from tests.helpers.vision import original_llava

TEXT = {"samples": 6, "seq_len": 64, "progress": False}


@pytest.fixture(autouse=True)
def temporary_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def stock_log_probabilities(folder, windows):
    model = stock(folder)
    return torch.cat([model(window).logits[0, :-1] for window in windows]).log_softmax(1)


@pytest.mark.slow
@torch.no_grad()
def test_the_figures_are_those_of_stock_transformers(llama, compressed, data, monkeypatch):
    monkeypatch.setattr("snugfit.engine.stepper.logits_chunk_size", lambda *_: 21)
    first, second = snugfit.eval([llama, compressed], data=data, dtype="float32", **TEXT).models
    windows = [torch.tensor([window]) for window in data_windows(open_meta_model(llama), data, 6 * 64, 64)]
    targets = torch.cat([window[0, 1:] for window in windows])
    theirs = stock_log_probabilities(llama, windows)
    ours = stock_log_probabilities(compressed, windows)
    kl = (theirs.exp() * (theirs - ours)).sum(1)
    for scores, expected in [(first, theirs), (second, ours)]:
        perplexity = torch.nn.functional.nll_loss(expected, targets).exp().item()
        assert scores.perplexity == pytest.approx(perplexity, rel=1e-4)
    assert (first.kl, first.top1, second.tokens) == (0, 1, len(targets))
    assert second.kl == pytest.approx(kl.mean().item(), rel=0.01)
    assert second.kl_p99 == pytest.approx(np.quantile(kl, 0.99, method="inverted_cdf"), rel=0.01)
    assert second.top1 == pytest.approx((ours.argmax(1) == theirs.argmax(1)).float().mean().item())
    assert (first.bits_per_weight, second.bits_per_weight) == pytest.approx((16, 4.5), abs=0.01)
    assert snugfit.eval(llama, data=data, **TEXT).models[0].perplexity == pytest.approx(first.perplexity, rel=0.005)


def test_a_standard_error_counts_windows_and_not_tokens():
    assert TokenMetric([[1.0] * 50, [2.0] * 50, [6.0] * 50]).stderr == pytest.approx(np.std([1, 2, 6], ddof=1) / 3**0.5)
    assert TokenMetric([[1.0, 2.0], []]).stderr is None


@pytest.mark.slow
def test_activations_are_rounded_as_verification_rounds_them(llama, out, data):
    snugfit.compress(llama, out, scheme="NVFP4", data=data, **QUICK)
    verified = snugfit.verify(out, against=llama, progress=False).kl
    rounded = snugfit.eval([llama, out], progress=False).models[1].kl
    weights_only = snugfit.eval([llama, out], progress=False, round_activations=False).models[1].kl
    assert rounded == pytest.approx(verified, rel=0.1)
    assert weights_only < 0.8 * rounded


def test_other_tokens_are_not_compared_and_the_table_says_so(llama, source, cli):
    save_tokenizer(source, adds_bos=False)
    done = cli("eval", llama, source, llama)
    rows = {line[:17].strip(): line[17:].split() for line in done.out.splitlines()}
    assert done.status == 0 and "makes other tokens" in done.err
    assert rows["KL to the first"][:3] == ["0.0000", "-", "0.0000"] and rows["perplexity"][1] == "±"


def test_images_reach_the_model_and_are_not_predicted(tmp_path, image):
    model = original_llava(tmp_path / "llava")
    turns = [{"role": "user", "content": "<image>What?"}]
    data = write_jsonl(tmp_path / "chats.jsonl", [{"messages": turns, "image": image.name}])
    (scores,) = snugfit.eval(model, data=data, dtype="float32", progress=False).models
    (window,) = data_windows(open_meta_model(model), data)
    assert scores.perplexity == pytest.approx(snugfit.verify(model, data=data, progress=False).perplexity, rel=0.05)
    assert scores.tokens == len(window) - 1 - 4 - 1  # four features, and the token after them


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["absent"], "absent: no such folder"),
        (["--limit", 5], "need --tasks"),
        (["--samples", 5], "need --data"),
        (["--data", "absent.txt"], "no such file"),
        (["--tasks", "gsm8k", "--include-path", "absent"], "no such folder"),
    ],
)
def test_bad_input_is_refused_before_a_model_loads(llama, cli, monkeypatch, flags, cause):
    monkeypatch.setattr(
        "snugfit.evaluation.comparison.side_by_side.load_engine", lambda *_, **__: pytest.fail("it loaded")
    )
    refused = cli("eval", llama, *flags)
    assert refused.status == 2 and cause in refused.err


def test_the_back_end_answers_and_scores_as_lm_evals_own(tmp_path, caplog):
    from lm_eval.models.huggingface import HFLM

    from snugfit.evaluation.comparison.harness import HarnessModel

    model = str(make_model(tmp_path / "model"))
    theirs = HFLM(model, dtype="float32", device="cpu", max_length=96)
    ours = HarnessModel(model, dtype="float32", max_model_len=96, batch_size=1, device="cuda:0", progress=False)

    def as_requests(*arguments):
        return [SimpleNamespace(args=args) for args in arguments]

    shared = "A long shared opening, which fills a page of the cache. "
    (free,) = ours.generate_until(as_requests((shared, {"until": [], "max_gen_toks": 20})))
    stop = next(letter for letter in free[2:] if letter.isascii())
    limits = [{"until": until, "max_gen_toks": 20} for until in ([], [stop], [f"{free[-1]}never"])]
    requests = as_requests(*[(shared, limit) for limit in limits], (shared * 3, limits[0]))
    actual = ours.generate_until(requests)
    assert actual == theirs.generate_until(requests)
    assert len(actual[1]) < len(actual[0])
    assert "are empty" not in caplog.text
    assert ours.generate_until(as_requests((shared, {"until": [free[0]], "max_gen_toks": 20}))) == [""]
    assert "1 of 1 answers are empty" in caplog.text

    pairs = [(shared, "one"), (shared, "two and three"), ("", "alone"), (shared * 3, " cut")]
    actual = ours.loglikelihood(as_requests(*pairs))
    expected = theirs.loglikelihood(as_requests(*pairs))
    assert actual == [(pytest.approx(value, abs=1e-3), is_greedy) for value, is_greedy in expected]

    requests = as_requests((shared * 4,), ("short",))
    assert ours.loglikelihood_rolling(requests) == pytest.approx(theirs.loglikelihood_rolling(requests), abs=1e-2)


@pytest.mark.slow
def test_tasks_outside_a_git_repository_print_no_error(llama, tmp_path, monkeypatch, capfd):
    local_gsm8k(tmp_path, monkeypatch)
    snugfit.eval(llama, tasks="gsm8k", limit=1, progress=False)
    assert "fatal" not in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"num_fewshot": None, "apply_chat_template": False}, {"num_fewshot": 2, "apply_chat_template": True}],
    ids=["defaults", "chat"],
)
def test_tasks_are_asked_and_scored_as_simple_evaluate_does(llama, tmp_path, monkeypatch, options):
    from lm_eval import simple_evaluate

    from snugfit.evaluation.comparison.harness import HarnessModel
    from snugfit.evaluation.comparison.tasks import Tasks

    local_gsm8k(tmp_path, monkeypatch)
    sampled = {
        "dataset_path": "openai/gsm8k",
        "dataset_name": "main",
        "test_split": "test",
        "fewshot_split": "train",
        "doc_to_text": "question",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": [], "do_sample": True, "temperature": 1.0, "max_gen_toks": 6},
        "metric_list": [{"metric": "exact_match"}],
    }
    configs = {"unstated": {}, "zero_shot": {"num_fewshot": 0}, "three_shot": {"num_fewshot": 3}}
    (tmp_path / "tasks").mkdir()
    for name, config in configs.items():
        (tmp_path / f"tasks/{name}.yaml").write_text(json.dumps({"task": name} | sampled | config))
    tasks = Tasks(list(configs), tmp_path / "tasks", progress=False, limit=3, **options)
    with snugfit.load(llama) as model:
        actual = tasks._evaluate(model)
        lm = HarnessModel(model, progress=False)
        expected = simple_evaluate(lm, tasks=list(configs), task_manager=tasks.manager, limit=3, **options)
    for key in ("results", "samples", "n-shot", "higher_is_better", "group_subtasks"):
        assert actual[key] == expected[key]


@pytest.mark.slow
def test_tasks_give_the_fraction_kept_and_lm_evals_command_knows_snugfit(llama, compressed, tmp_path, cli, monkeypatch):
    local_gsm8k(tmp_path, monkeypatch)
    task = {
        "task": "sums",
        "dataset_path": "openai/gsm8k",
        "dataset_name": "main",
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "{{ [question[0] ~ 'x', 'x' ~ question[0]] }}",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/sums.yaml").write_text(json.dumps(task))
    flags = ["--tasks", "SUMS", "--include-path", "tasks", "--json"]
    models = json.loads(cli("eval", llama, compressed, *flags).out)["models"]
    first = models[0]["tasks"]["sums"]["acc,none"]
    second = models[1]["tasks"]["sums"]["acc,none"]
    assert 0 < first["score"] < 1 and (first["kept"], first["kept_stderr"]) == (1, 0)
    assert first["stderr"] == pytest.approx(math.sqrt(first["score"] * (1 - first["score"]) / 11))
    assert second["kept"] == second["score"] / first["score"] and second["kept_stderr"] is not None
    command = [Path(sys.executable).with_name("lm_eval"), "--model", "snugfit", "--model_args", f"pretrained={llama}"]
    subprocess.run([*command, "--tasks", "tasks/sums.yaml", "--output_path", "results"], check=True)
    (results,) = tmp_path.glob("results/*/results*.json")
    assert json.loads(results.read_text())["results"]["sums"]["acc,none"] == first["score"]
