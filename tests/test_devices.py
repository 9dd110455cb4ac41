"""The code that a GPU runs. Without one, what can be checked on the CPU."""

import pytest
import torch

import snugfit
from snugfit import machine
from snugfit.model import devices
from snugfit.quant.search import Search
from tiny import MIXTURES, QUICK, make_model, random_ids, relative_error, stock_logits


def test_no_tensor_is_made_on_the_default_device(llama, compressed, out, data):
    """On a GPU the default device is the wrong one. Here it is made wrong: meta tensors mix with nothing."""
    ids = random_ids(30)
    with torch.device("meta"):
        assert snugfit.compress(llama, out, device="cpu", data=data, quantize_embedding=True, **QUICK).passed
        model = snugfit.load(compressed, device="cpu", dtype="bfloat16")
        assert model.generate("Hi", max_tokens=3, temperature=1, top_k=5, ignore_eos=True).completion_tokens == 3
        logits = model.logits(ids)
    assert relative_error(logits, stock_logits(compressed, ids)) < 0.03


@pytest.mark.parametrize(
    "options", [{"scheme": "NVFP4", "sparsity": "2:4", "kv_cache_dtype": "fp8"}, {"bits": 4.5}, {"scheme": "W8A8"}]
)
def test_nor_is_one_by_any_scheme_or_by_experts(tmp_path, out, data, options, monkeypatch):
    source = make_model(tmp_path / "source", "mixtral", **MIXTURES["mixtral"])
    monkeypatch.setattr(Search, "native", Search.in_torch)  # as on a GPU
    with torch.device("meta"):
        assert snugfit.compress(source, out, device="cpu", data=data, **options, **QUICK).passed


def test_fast_matmuls_are_for_calibration_and_are_put_back(llama, out, data, monkeypatch):
    monkeypatch.setattr(devices, "has_fast_bfloat16", lambda: True)
    backend, cpu = torch.backends.mkldnn.matmul, torch.device("cpu")
    before = backend.fp32_precision
    with devices.matmul_precision(cpu, fast=True):
        assert backend.fp32_precision == "bf16"
        with devices.matmul_precision(cpu, fast=False):
            assert backend.fp32_precision == "ieee"
    assert snugfit.compress(llama, out, device="cpu", data=data, **QUICK).passed
    assert backend.fp32_precision == before


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpu_gives_the_cpus_result(llama, tmp_path, data):
    cpu, gpu = (snugfit.compress(llama, tmp_path / name, device=name, data=data, **QUICK) for name in ("cpu", "cuda"))
    assert gpu.passed and gpu.kl == pytest.approx(cpu.kl, rel=0.2)
    assert snugfit.compress(llama, tmp_path / "own-text", device="cuda", **QUICK).passed
    mixture = make_model(tmp_path / "mixture", "deepseek_v2", **MIXTURES["deepseek_v2"])
    for options in ({"scheme": "NVFP4", "sparsity": "2:4"}, {"scheme": "W8A8"}, {"bits": 4.5}):
        capped = {"device": "cuda", "gpu_memory": "2GiB", "data": data, "overwrite": True}
        assert snugfit.compress(mixture, tmp_path / "experts", **options, **capped, **QUICK).passed
    ids = random_ids(70)
    expected = stock_logits(tmp_path / "cuda", ids)
    assert relative_error(snugfit.load(tmp_path / "cuda", device="cuda", dtype="float32").logits(ids), expected) < 1e-4
    assert relative_error(snugfit.load(tmp_path / "cuda", device="cuda").logits(ids), expected) < 0.03


@pytest.mark.parametrize(("limit", "cores"), [("max 100000", None), ("250000 100000", 2), ("50000 100000", 1)])
@pytest.mark.parametrize("level", ["", "job", "job/step"])
def test_limits_are_read_from_the_container_and_from_any_group_above_the_process(
    tmp_path, monkeypatch, limit, cores, level
):
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    (tmp_path / "own").write_text("0::/job/step\n")
    (tmp_path / "job/step").mkdir(parents=True)
    for name, content in {"cpu.max": limit, "memory.max": "1000", "memory.stat": "anon 300\nfile 600"}.items():
        (tmp_path / level / name).write_text(content + "\n")
    assert (machine.cpu_quota(), machine.available_memory()) == (cores, 700)
