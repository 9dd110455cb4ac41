"""A run that is stopped goes on where it was, and writes what an unbroken run would."""

import errno
import json
import os
import signal
import subprocess
import sys
import time

import pytest

import snugfit
from snugfit.checkpoint.writer import ShardWriter
from snugfit.compression.journal import Journal
from tests.helpers.tiny import MOE_FAMILIES, QUICK, edit_tensors, make_model, write_jsonl

FLAGS = ["--samples", "8", "--seq-len", "48", "--json"]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=6)


@pytest.fixture
def work_dir(out):
    return out.with_name(".out.partial")


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def stop_at(monkeypatch, step, *arguments, error=KeyboardInterrupt, **options):
    """Stops a run when it has written that step's tensors, and not yet noted the step."""
    write = Journal.write

    def stopping(self, name, values):
        if name == step:
            raise error
        write(self, name, values)

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(Journal, "write", stopping)
        snugfit.compress(*arguments, **QUICK | options)


@pytest.mark.slow
def test_a_killed_process_is_resumed_by_the_same_command(deep, out, work_dir, data, tmp_path, cli):
    command = ["compress", deep, out, "--data", data, *FLAGS]
    child = subprocess.Popen([sys.executable, "-m", "snugfit", *command], stderr=subprocess.DEVNULL)
    while not (work_dir / "journal/block-2.json").exists():
        assert child.poll() is None
        time.sleep(0.002)
    child.send_signal(signal.SIGSTOP)
    assert "Another snugfit run is writing" in cli(*command).err
    child.kill()
    child.wait()
    assert not out.exists() and not list(work_dir.rglob("config.json"))
    resumed = cli(*command)
    assert 2 <= json.loads(resumed.out)["resumed_layers"] < 6 and "Resuming after layer" in resumed.err
    snugfit.compress(deep, tmp_path / "unbroken", data=data, **QUICK)
    assert weights(out) == weights(tmp_path / "unbroken") and not work_dir.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "FP8", "kv_cache_dtype": "fp8"},
        {"bits": 4.5},
        {"data": None},
        {"algorithm": "rtn"},
        {"effort": "high"},
    ],
    ids=str,
)
def test_scales_folds_mixed_precision_generated_text_and_the_report_survive(tmp_path, out, data, monkeypatch, options):
    source = make_model(tmp_path / "source", "mixtral", **MOE_FAMILIES["mixtral"])
    options = {"data": data} | options
    stop_at(monkeypatch, "block-2", source, out, **options)
    resumed = snugfit.compress(source, out, **options, **QUICK)
    unbroken = snugfit.compress(source, tmp_path / "whole", **options, **QUICK)
    assert (resumed.resumed_layers, unbroken.resumed_layers) == (1, 0)
    assert weights(out) == weights(tmp_path / "whole") and resumed.expert_tokens == unbroken.expert_tokens


@pytest.mark.slow
def test_a_full_disk_keeps_the_work(deep, out, data, monkeypatch):
    write = ShardWriter.write

    def filling(self, name, pieces):
        if name.startswith("model.layers.3.mlp.up_proj.weight_"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(self, name, pieces)

    with monkeypatch.context() as patch, pytest.raises(snugfit.DoesNotFitError, match="is full"):
        patch.setattr(ShardWriter, "write", filling)
        snugfit.compress(deep, out, data=data, **QUICK)
    report = snugfit.compress(deep, out, data=data, **QUICK)
    assert (report.passed, report.resumed_layers) == (True, 3)


@pytest.mark.slow
def test_what_changed_is_named_and_the_old_run_is_given_up_only_if_asked(source, out, data, tmp_path, monkeypatch):
    stop_at(monkeypatch, "block-2", source, out, data=data)
    other = write_jsonl(tmp_path / "other.jsonl", [{"text": "other words " * 50}])
    changes = {
        "scheme or its layers": {"group_size": 32},
        "calibration text": {"data": other},
        "format": {"format": "awq"},
    }
    for name, change in changes.items():
        with pytest.raises(snugfit.InputError, match=f"differs from this one in: .*the {name}"):
            snugfit.compress(source, out, **QUICK | {"data": data} | change)
    (source / "NOTICE").write_text("A new side file.")
    with pytest.raises(snugfit.InputError, match="differs from this one in: the source model"):
        snugfit.compress(source, out, data=data, **QUICK)
    (source / "NOTICE").unlink()
    edit_tensors(source, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"][77, 5].add_(1))
    with pytest.raises(snugfit.InputError, match="differs from this one in: the source model"):
        snugfit.compress(source, out, data=data, **QUICK)
    assert snugfit.compress(source, out, data=data, overwrite=True, **QUICK).resumed_layers == 0


@pytest.mark.slow
@pytest.mark.parametrize("file", ["model/model.safetensors", "rank-0/quantized-1", "journal/block-1.json"])
def test_damaged_work_is_done_again(llama, out, work_dir, data, tmp_path, monkeypatch, caplog, file):
    stop_at(monkeypatch, "block-2", llama, out, data=data)
    os.truncate(work_dir / file, 100)
    assert snugfit.compress(llama, out, data=data, **QUICK).resumed_layers == 0 and "done again" in caplog.text
    snugfit.compress(llama, tmp_path / "unbroken", data=data, **QUICK)
    assert weights(out) == weights(tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("effort", ["default", "high"])
def test_two_ranks_give_one_ranks_result(tmp_path, out, data, effort):
    source = make_model(tmp_path / "source", "mixtral", **MOE_FAMILIES["mixtral"])
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    options = ["--data", data, "--scheme", "FP8", "--smoothing", "0.5", "--effort", effort, *FLAGS]
    command = [*launch, "--master-port", str(20000 + os.getpid() % 9000), "-m", "snugfit", "compress", source, out]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else None
    finished = subprocess.run([*command, *options], stdout=subprocess.PIPE, check=True, env=environment)
    two = json.loads(finished.stdout)
    one = snugfit.compress(source, tmp_path / "one", scheme="FP8", smoothing=0.5, effort=effort, data=data, **QUICK)
    # Ties in the router move so small a KL: one rank's is 0.00054 to 0.00067, by the instruction set.
    assert two["passed"] and two["kl"] == pytest.approx(one.kl, rel=0.35)
    assert sum(tokens["routed"] for tokens in two["expert_tokens"].values()) == 4 * one.calibration_tokens
    assert sorted(path.name for path in tmp_path.iterdir()) == ["one", "out", "source"]
