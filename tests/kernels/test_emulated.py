"""The instruction sets that this machine may lack, each beside the portable kernels."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from snugfit.kernels.cpu.kernels import instruction_sets

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"


def build(compiler, program, instruction_sets, flags):
    names = ["matrix", "project", "attention", "isa/portable", *(f"isa/{name}" for name in instruction_sets)]
    sources = [HERE / "emulated.cpp", *(CSRC / f"{name}.cpp" for name in names)]
    tested = ",".join(f"&{name}_kernels" for name in instruction_sets)
    options = ["-O0", "-std=c++17", f"-DTESTED={tested}", "-I", CSRC, "-I", HERE, "-o", program]
    subprocess.run([compiler, *flags, *options, *sources], check=True)


def assert_all_agree(command, num_sets):
    lines = subprocess.check_output(command, text=True).splitlines()
    assert len(lines) == 84 * num_sets
    assert [line for line in lines if not float(line.split()[-1]) < 1e-5] == []


@pytest.mark.qemu
def test_neon_and_i8mm_under_qemu(tmp_path):
    compiler = "aarch64-linux-gnu-g++"
    if not (shutil.which(compiler) and shutil.which("qemu-aarch64")):
        reason = "qemu and a compiler for Arm are not installed"
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason)
    build(compiler, tmp_path / "arm", ["neon", "i8mm"], ["-static", "-march=armv8.2-a+dotprod+i8mm"])
    assert_all_agree(["qemu-aarch64", "-cpu", "max", tmp_path / "arm"], num_sets=2)


@pytest.mark.slow
@pytest.mark.skipif("avx512" not in instruction_sets(), reason="the rest of its kernel is AVX-512")
def test_amx_with_its_tiles_in_software(tmp_path):
    flags = ["-march=cascadelake", '-DSNUGFIT_AMX_INSTRUCTIONS="amx_model.h"']
    build("c++", tmp_path / "amx", ["amx"], flags)
    assert_all_agree([tmp_path / "amx"], num_sets=1)
