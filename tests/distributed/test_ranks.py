"""Tensor and pipeline parallelism. Most tests run the ranks as threads; some start real processes."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import snugfit
from snugfit.checkpoint.reader import Checkpoint
from snugfit.formats.codecs import read_weight
from snugfit.formats.codecs.slices import read_slice
from snugfit.formats.layouts import Catalog
from tests.helpers.foreign import to_gptq
from tests.helpers.gpus import ReplayableKernels
from tests.helpers.tiny import (
    FAMILIES,
    MOE_FAMILIES,
    edit_tensors,
    make_model,
    random_ids,
    relative_error,
    stock_logits,
)
from tests.helpers.vision import ask, original_llava
from tests.helpers.vision_families import CHATS, gemma3, qwen3_vl, stock_answer, worst_error

IDS = random_ids(40)


def logits_on(folder, tp_size=1, pp_size=1, dtype="float32", inputs=None):
    sizes = {"tensor_parallel_size": tp_size, "pipeline_parallel_size": pp_size}
    with snugfit.load(folder, dtype=dtype, device="cpu", **sizes) as model:
        return model.logits(**inputs) if inputs else model.logits(IDS)


@pytest.mark.slow
def test_every_format_gives_the_same_logits_on_one_and_three_ranks(case, in_threads):
    expected = logits_on(case["folder"], inputs=case["inputs"])
    logits = logits_on(case["folder"], tp_size=3, inputs=case["inputs"])
    assert relative_error(logits, expected) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, *MOE_FAMILIES])
def test_every_family_gives_stock_logits_when_sharded_both_ways(tmp_path, family, in_threads):
    folder = make_model(tmp_path, family, **(FAMILIES | MOE_FAMILIES)[family])
    expected = stock_logits(folder, IDS)
    assert relative_error(logits_on(folder, tp_size=3), expected) < 1e-4
    assert relative_error(logits_on(folder, tp_size=2, pp_size=2), expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("shuffled", [False, True])
def test_three_groups_are_sharded_two_and_one_on_the_fast_path_too(tmp_path, in_threads, shuffled):
    folder = make_model(tmp_path, intermediate_size=384)
    to_gptq(folder, group=128, shuffled=shuffled)
    expected = logits_on(folder)
    assert relative_error(logits_on(folder, tp_size=2), expected) < 1e-5
    assert relative_error(logits_on(folder, tp_size=2, dtype="auto"), expected) < 0.03
    with snugfit.load(folder, device="cpu", tensor_parallel_size=2) as model:
        runner = model._engine.runner
        shard = runner.model.costs.shard_plan.shard(runner.spec.blocks[0], "mlp.down_proj", 128, 384)
    assert shard.columns == range(256)


@pytest.mark.slow
def test_any_slice_of_any_format_has_the_values_of_the_whole(case):
    checkpoint = Checkpoint(case["folder"])
    entry = next(entry for name, entry in Catalog(checkpoint).entries.items() if "o_proj.weight" in name)
    whole = read_weight(checkpoint, entry).dequantize()

    def spans(size):
        bounds = st.lists(st.integers(0, size // 4), min_size=2, max_size=2, unique=True)
        return bounds.map(lambda pair: range(4 * min(pair), 4 * max(pair)))

    @given(rows=spans(entry.shape[0]), columns=spans(entry.shape[1]))
    def check(rows, columns):
        assert torch.equal(read_slice(checkpoint, entry, rows, columns).dequantize(), whole[rows][:, columns])

    check()


@pytest.mark.slow
@pytest.mark.parametrize("quantized", [False, True])
def test_a_rank_reads_only_its_shard(tmp_path, quantized):
    folder = make_model(tmp_path, hidden_size=512, intermediate_size=4096, num_hidden_layers=1)
    if quantized:
        to_gptq(folder)
    checkpoint = Checkpoint(folder)
    entry = Catalog(checkpoint).entries["model.layers.0.mlp.down_proj.weight"]
    process = psutil.Process()
    size = sum(checkpoint.tensors[name].nbytes for name in entry.tensors)
    for rows, columns in ((range(128), range(4096)), (range(512), range(1024, 2048))):
        before = process.io_counters().read_chars
        read_slice(checkpoint, entry, rows, columns)
        assert 0.25 * size <= process.io_counters().read_chars - before < 0.4 * size


@pytest.mark.slow
@pytest.mark.parametrize("make", [qwen3_vl, gemma3])
def test_deepstack_positions_and_two_way_masks_cross_ranks(tmp_path, in_threads, make):
    expected = stock_answer(*make(tmp_path), CHATS[0])
    options = {"dtype": "float32", "device": "cpu", "tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    with snugfit.load(tmp_path, **options) as model:
        model._engine.scheduler.max_batched_tokens = 23
        assert worst_error(model.logits(**expected.inputs)[0], expected.logits) < 1e-4
        assert model.chat(CHATS[0], max_tokens=6, temperature=0, ignore_eos=True).token_ids == expected.tokens


@pytest.mark.slow
def test_images_and_overflows_cross_ranks(tmp_path, image, in_threads):
    source = original_llava(tmp_path / "llava")
    expected = snugfit.load(source, dtype="float32").chat(ask(image), max_tokens=6).token_ids
    options = {"dtype": "float32", "device": "cpu", "tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    with snugfit.load(source, **options) as model:
        assert model.chat(ask(image), max_tokens=6).token_ids == expected
    edit_tensors(source, lambda tensors: tensors["model.layers.1.mlp.up_proj.scales"][:, -1].fill_(torch.nan))
    with (
        snugfit.load(source, **options) as model,
        pytest.raises(snugfit.NumericalError, match=r"1\.mlp\.up_proj gave NaN"),
    ):
        model.generate("Hi")


@pytest.mark.slow
def test_a_rank_that_dies_gives_an_error_and_leaves_no_process(compressed):
    expected = snugfit.load(compressed, dtype="float32").generate("Hi", max_tokens=9).token_ids
    before = set(psutil.Process().children())
    with snugfit.load(compressed, dtype="float32", device="cpu", tensor_parallel_size=3) as model:
        workers = set(psutil.Process().children()) - before
        assert len(workers) == 2
        connections = [connection for worker in workers for connection in worker.net_connections()]
        assert {connection.laddr.ip for connection in connections if connection.status == "LISTEN"} == {"127.0.0.1"}
        assert model.generate("Hi", max_tokens=9).token_ids == expected
        stream = model.stream("Hi", max_tokens=900, ignore_eos=True)
        next(stream)
        max(workers, key=lambda worker: worker.pid).kill()
        with pytest.raises(snugfit.RankError, match="Rank 2 was killed by signal 9"):
            list(stream)
    assert not any(worker.is_running() for worker in workers)


@pytest.mark.slow
def test_torchrun_starts_the_ranks_and_only_the_first_answers(compressed):
    expected = snugfit.load(compressed, dtype="float32").chat([{"role": "user", "content": "Hi"}], max_tokens=9)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
    ]
    flags = ["-pp", "2", "--dtype", "float32", "--device", "cpu", "--max-tokens", "9", "--json"]
    done = subprocess.run(
        [*torchrun, "-m", "snugfit", "run", compressed, "Hi", *flags],
        capture_output=True,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["token_ids"] == expected.token_ids, done.stderr


def test_a_slow_path_that_a_worker_finds_reaches_the_plan(compressed, in_threads, monkeypatch):
    monkeypatch.setattr("snugfit.model.fused._TOLERANCE", -1)
    with snugfit.load(compressed, pipeline_parallel_size=2) as model:
        blocks = [sentence.split()[0] for sentence in model.plan.slow_paths]
    assert blocks == ["model.layers.0", "model.layers.1"]


@pytest.mark.slow
def test_tensor_parallel_ranks_overlap_steps_and_replay_graphs(tmp_path, in_threads, monkeypatch):
    """The workers get each token from the driver's device. A graph here is its forward, run again on its inputs."""
    make_model(tmp_path, "llama")
    prompts = ["a", "some words", "1 2 3"]
    options = {"max_tokens": 12, "ignore_eos": True, "temperature": 1.0, "seed": 0}
    with snugfit.load(tmp_path, dtype="float32") as model:
        expected = [answer.token_ids for answer in model.generate(prompts, **options)]

    capturer = SimpleNamespace(capture=lambda forward: SimpleNamespace(replay=forward))
    monkeypatch.setattr("snugfit.engine.cuda_graphs.GraphCapturer", lambda _: capturer)
    monkeypatch.setattr("snugfit.model.placed.kernels_for", lambda _, dtype, *__: ReplayableKernels(dtype))
    monkeypatch.setattr("snugfit.planner.obstacles.kernels_obstacle", lambda *_, **__: None)
    with snugfit.load(tmp_path, dtype="float32", tensor_parallel_size=2, max_num_seqs=4) as model:
        model._engine.stepper.overlaps = True
        assert sorted(model._engine.runner.graphs.captured) == [1, 2, 4]
        assert [answer.token_ids for answer in model.generate(prompts, **options)] == expected
