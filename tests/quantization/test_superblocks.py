"""GGUF's grids. The values are always those that the gguf library reads from the encoded blocks."""

import gguf
import pytest
import torch

from snugfit.config.gguf_types import GGUF_SCHEMES
from snugfit.formats.codecs.gguf_blocks import encode_blocks
from snugfit.kernels.cpu.kernels import instruction_sets
from snugfit.quantization.factor import factorize
from snugfit.quantization.nearest import round_to_nearest
from snugfit.quantization.schemes import grid_of
from snugfit.quantization.search import Search
from snugfit.quantization.solver import solve
from snugfit.weights import DenseWeight
from tests.helpers.tiny import relative_error

COLUMNS = 512
TYPES = [name for name in GGUF_SCHEMES if name != "MXFP4"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def grid(type_name):
    return grid_of(GGUF_SCHEMES[type_name], COLUMNS)


def as_read(type_name, weight):
    blocks = encode_blocks(type_name, weight).numpy()
    return torch.tensor(gguf.dequantize(blocks, gguf.GGMLQuantizationType[type_name]))


def solved(type_name, weight, inputs):
    hessian = inputs.T @ inputs
    factor = factorize(hessian.clone(), len(inputs), grid(type_name).group_size)
    return as_read(type_name, solve(weight, factor, grid(type_name)))


def rounded(type_name, weight):
    return as_read(type_name, round_to_nearest(DenseWeight(weight), grid(type_name)))


@pytest.mark.parametrize("type_name", TYPES)
def test_the_solver_leaves_a_third_of_the_error_of_rounding_on_held_out_inputs(type_name):
    weight = 0.05 * torch.randn(32, COLUMNS)
    inputs = torch.randn(2000, 16) @ torch.randn(16, COLUMNS) + 0.5 * torch.randn(2000, COLUMNS)
    calibration, held_out = inputs.split([1500, 500])
    expected = held_out @ weight.T
    rounding_error = relative_error(held_out @ rounded(type_name, weight).T, expected)
    assert rounding_error < 1.9 / 2 ** GGUF_SCHEMES[type_name].bits
    assert relative_error(held_out @ solved(type_name, weight, calibration).T, expected) < rounding_error / 3


@pytest.mark.parametrize("type_name", ["Q4_1", "Q5_1"])
def test_rounding_with_a_search_beats_the_library(type_name):
    weight = torch.randn(32, COLUMNS)
    kind = gguf.GGMLQuantizationType[type_name]
    by_library = torch.tensor(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    assert relative_error(rounded(type_name, weight), weight) < 0.95 * relative_error(by_library, weight)


@pytest.mark.parametrize("type_name", TYPES)
def test_rows_of_zeros_of_one_sign_and_of_any_size_keep_their_values(type_name):
    weight = torch.randn(6, COLUMNS)
    weight[0] = 0
    weight[1] = weight[1].abs() + 1
    weight[2] = -weight[2].abs() - 1
    weight[3] *= 1e-3
    weight[4] *= 1e3
    weight[5, 32:300] = 0
    for values in (rounded(type_name, weight), solved(type_name, weight, torch.randn(2000, COLUMNS))):
        assert values[0].abs().max() < 1e-6
        errors = (values - weight)[1:].norm(dim=1) / weight[1:].norm(dim=1)
        assert errors.max() < 2.5 / 2 ** GGUF_SCHEMES[type_name].bits


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("type_name", ["Q4_K", "IQ4_XS"])
def test_the_native_search_equals_the_one_in_torch(type_name, isa, monkeypatch):
    monkeypatch.setenv("SNUGFIT_ISA", isa)
    weight = torch.randn(150, COLUMNS)
    group = weight[:, 32:64].T
    fitted = grid(type_name).fitted(weight).of_group(1)
    search = Search(group, torch.eye(32) + 0.1 * torch.randn(32, 32).tril(-1), torch.rand(32), fitted.levels)
    candidates = fitted.candidates(group.amin(0), group.amax(0))
    levels, _ = search.native(candidates)
    expected, _ = search.in_torch(candidates)
    assert levels.isclose(expected, atol=1e-4).all(0).sum() >= 148  # a last bit can flip a rounding
