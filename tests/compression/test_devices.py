"""The code that a GPU runs. Without one, what can be checked on the CPU."""

import pytest
import torch

import snugfit
from snugfit.compression.calibration import spill
from snugfit.kernels.cpu.kernels import instruction_sets
from snugfit.kernels.cpu.products import Int16Matrix
from snugfit.model import devices
from snugfit.quantization.search import Search
from snugfit.utils import machine
from tests.helpers.gpus import fake_gpus
from tests.helpers.tiny import MOE_FAMILIES, QUICK, make_model, random_ids, relative_error, stock_logits


def test_no_tensor_is_made_on_the_default_device(llama, compressed, out, data):
    """On a GPU the default device is the wrong one. Here it is made wrong: meta tensors mix with nothing."""
    ids = random_ids(30)
    with torch.device("meta"):
        assert snugfit.compress(llama, out, device="cpu", data=data, quantize_embedding=True, **QUICK).passed
        model = snugfit.load(compressed, device="cpu", dtype="bfloat16")
        assert model.generate("Hi", max_tokens=3, temperature=1, top_k=5, ignore_eos=True).completion_tokens == 3
        logits = model.logits(ids)
    assert relative_error(logits, stock_logits(compressed, ids)) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"scheme": "NVFP4", "sparsity": "2:4", "kv_cache_dtype": "fp8"}, {"bits": 4.5}, {"scheme": "W8A8"}]
)
def test_nor_is_one_by_any_scheme_or_by_experts(tmp_path, out, data, options, monkeypatch):
    source = make_model(tmp_path / "source", "mixtral", **MOE_FAMILIES["mixtral"])
    monkeypatch.setattr(Search, "native", Search.in_torch)  # as on a GPU
    with torch.device("meta"):
        assert snugfit.compress(source, out, device="cpu", data=data, **options, **QUICK).passed


def test_fast_matmuls_are_for_calibration_and_are_put_back(llama, out, data, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: True)
    backend = torch.backends.mkldnn.matmul
    cpu = torch.device("cpu")
    before = backend.fp32_precision
    with devices.matmul_precision(cpu, fast=True):
        assert backend.fp32_precision == "bf16"
        with devices.matmul_precision(cpu, fast=False):
            assert backend.fp32_precision == "ieee"
    assert snugfit.compress(llama, out, device="cpu", data=data, **QUICK).passed
    assert backend.fp32_precision == before


@pytest.mark.skipif("avx2" not in instruction_sets(), reason="only x86 has them")
@pytest.mark.parametrize(("capability", "rounds"), [("AVX2", True), ("AVX512", False)])
def test_products_are_rounded_only_where_torch_has_no_wider_ones(monkeypatch, capability, rounds):
    monkeypatch.setenv("SNUGFIT_ISA", "avx2")
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    with devices.matmul_precision(torch.device("cpu"), fast=True):
        assert bool(Int16Matrix.if_faster(torch.ones(256, 256))) == rounds


@pytest.mark.slow
def test_activations_on_a_gpu_or_on_disk_give_the_same_model(tmp_path, data, monkeypatch):
    source = make_model(tmp_path / "source", "deepseek_v2", **MOE_FAMILIES["deepseek_v2"])
    gpu_table = spill.GpuTable
    tables = []

    def counting(values):
        tables.append(values.shape)
        return gpu_table(values)

    monkeypatch.setattr(spill, "GpuTable", counting)
    made = {}
    for fraction in (0, 3e-5, 0.75):  # of 16 GiB: no table, some, and all
        monkeypatch.setattr("snugfit.compression.pipeline._SPARE_GPU_FRACTION", fraction)
        with fake_gpus(monkeypatch):
            assert snugfit.compress(source, tmp_path / "out", data=data, overwrite=True, **QUICK).passed
        made[len(tables)] = (tmp_path / "out/model.safetensors").read_bytes()
        tables.clear()
    assert len(made) == 3 and len(set(made.values())) == 1


@pytest.mark.parametrize(("limit", "cores"), [("max 100000", None), ("250000 100000", 2), ("50000 100000", 1)])
@pytest.mark.parametrize("level", ["", "job", "job/step"])
def test_limits_are_read_from_the_container_and_from_any_group_above_the_process(
    tmp_path, monkeypatch, limit, cores, level
):
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_PROCESS_CGROUPS", tmp_path / "cgroup")
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    (tmp_path / "job/step").mkdir(parents=True)
    for name, content in {"cpu.max": limit, "memory.max": "1000", "memory.stat": "anon 300\nfile 600"}.items():
        (tmp_path / level / name).write_text(content + "\n")
    assert (machine.cpu_quota(), machine.available_memory()) == (cores, 700)
