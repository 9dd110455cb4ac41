"""The memory limit, the estimate that guards it, and the tables that keep activations out of memory."""

import json
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import snugfit
from snugfit.compression.calibration.spill import Scratch
from snugfit.utils.units import format_duration, parse_sizes
from tests.helpers.layer_kinds import make_kind
from tests.helpers.tiny import QUICK, make_model, write_jsonl

MIB = 2**20


def compress_in_subprocess(*argv):
    done = subprocess.run([sys.executable, "-m", "snugfit", "compress", *map(str, argv), "--json"], capture_output=True)
    return json.loads(done.stdout)


@pytest.mark.slow
def test_memory_stays_under_the_smallest_limit_whatever_the_depth_and_samples(tmp_path, out):
    sizes = {"hidden_size": 256, "intermediate_size": 512}
    data = write_jsonl(tmp_path / "data.jsonl", [{"text": f"{n} squared is {n * n}. " * 9} for n in range(512)])
    shallow = make_model(tmp_path / "shallow", num_hidden_layers=1, **sizes)
    deep = make_model(tmp_path / "deep", num_hidden_layers=24, **sizes)
    options = ["--data", data, "--seq-len", 128, "--overwrite"]
    refused = compress_in_subprocess(shallow, out, *options, "--samples", 8, "--max-memory", "100MiB")
    limit_mib = int(re.search(r"The least that would do is --max-memory (\d+)MiB", refused["error"])[1])
    peaks = []
    for model, samples in ((shallow, 8), (deep, 8), (shallow, 512)):
        report = compress_in_subprocess(model, out, *options, "--samples", samples, "--max-memory", f"{limit_mib}MiB")
        peaks.append(report["peak_memory_bytes"])
    first, *others = peaks
    # One stream of 512 samples is 64 MiB, and the deep model 54 MiB in float32.
    assert max(others) < min(first + 25 * MIB, limit_mib * MIB)


@pytest.mark.slow
def test_the_smallest_limit_holds_where_a_scan_takes_the_most(tmp_path, out):
    model = make_kind(tmp_path / "model", "Mamba-2", mamba_chunk_size=256, mamba_n_heads=32, mamba_d_head=8)
    data = write_jsonl(tmp_path / "data.jsonl", [{"text": f"{n} squared is {n * n}. " * 80} for n in range(2)])
    options = ["--data", data, "--samples", 2, "--seq-len", 1024, "--scheme", "W8A16"]
    refused = compress_in_subprocess(model, out, *options, "--max-memory", "100MiB")
    limit_mib = int(re.search(r"The least that would do is --max-memory (\d+)MiB", refused["error"])[1])
    report = compress_in_subprocess(model, out, *options, "--max-memory", f"{limit_mib}MiB")
    assert 0.8 * limit_mib < report["peak_memory_bytes"] / MIB < limit_mib


def test_a_memory_limit_that_cannot_be_kept_is_refused_before_any_work(
    llama, out, fails_before_output, cli, monkeypatch
):
    refused = cli("compress", llama, out, "--max-memory", "0.1")
    assert refused.status == 1 and "may use 102.4 MiB" in refused.err
    assert cli("compress", llama, out, "--max-memory", "0.1", "--dry-run").status == 1
    monkeypatch.setattr("snugfit.compression.memory_limit.available_memory", lambda: 0)
    with pytest.raises(snugfit.DoesNotFitError, match="The least that would do"):
        snugfit.compress(llama, out)


def test_a_smaller_copy_writes_the_text_where_only_that_fits_and_then_data_is_asked_for(shared, out, monkeypatch):
    monkeypatch.setattr("snugfit.compression.memory_limit.available_memory", lambda: 2**40)
    monkeypatch.setattr("snugfit.compression.cost.resident_memory", lambda: 400 * MIB)

    def estimate(gib):
        return snugfit.compress(shared / "configs/Phi-3-mini-4k", out, max_memory=gib, device="cpu", dry_run=True)

    ample = estimate(16)
    tight = estimate(4)
    short = estimate(2.5)
    assert (ample.fits, tight.fits, short.fits) == (True, True, False) and "Pass --data" in short.problem
    assert tight.peak_memory_bytes <= 4 * 2**30 < ample.peak_memory_bytes


def test_a_dry_run_needs_only_the_config_and_writes_nothing(llama, compressed, out, tmp_path):
    (tmp_path / "config").mkdir()
    shutil.copy(llama / "config.json", tmp_path / "config")
    for model in (llama, tmp_path / "config"):
        estimate = snugfit.compress(model, out, group_size=32, dry_run=True, **QUICK)
        assert estimate.fits and estimate.seconds > 0 and estimate.calibration_tokens == 8 * 48
        assert estimate.disk_bytes > estimate.bytes == snugfit.inspect(compressed).bytes
    assert [path.name for path in tmp_path.iterdir()] == ["config"]


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("7GiB", [7 * 2**30]),
        ("900 mib", [900 * MIB]),
        ("12GB", [12 * 10**9]),
        (1.5, [1536 * MIB]),
        ("22,11 2G", [22 * 2**30, 11 * 2**30, 2 * 2**30]),
        ([1, "2MiB"], [2**30, 2 * MIB]),
    ],
)
def test_sizes_take_units(text, sizes):
    assert parse_sizes(text, "--flag") == sizes


@pytest.mark.parametrize("text", ["", "-1", "1,5", "1.5.2", "7 gigs", "nan"])
def test_what_is_not_one_size_is_refused(text):
    with pytest.raises(snugfit.InputError, match="give a size such as"):
        parse_sizes(text, "--max-memory", max_count=1)


def test_an_estimate_of_time_has_one_unit():
    assert format_duration(100) == "100 seconds"
    assert format_duration(1181) == "20 minutes"
    assert format_duration(90_000) == "25 hours"
    assert format_duration(5_024_699) == "58 days"


@given(writes=st.lists(st.sets(st.integers(0, 39), min_size=1), max_size=6), width=st.integers(1, 3000))
def test_a_table_on_disk_behaves_as_a_tensor(tmp_path_factory, writes, width):
    expected = torch.zeros(40, width)
    with Scratch(tmp_path_factory.getbasetemp(), SimpleNamespace(tokens=40, device=torch.device("cpu"))) as scratch:
        table = scratch.table(width)
        for indices in writes:
            rows = torch.tensor(sorted(indices))
            assert torch.equal(table[rows], expected[rows])
            values = torch.randn(len(rows), width)
            table[rows] = values
            expected[rows] = values
        assert torch.equal(table[slice(3, 40)], expected[3:])
