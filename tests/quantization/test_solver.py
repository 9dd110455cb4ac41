import pytest
import torch

from snugfit.kernels.cpu.kernels import instruction_sets
from snugfit.quantization.factor import factorize
from snugfit.quantization.floats import Float8Grid, Mxfp4Grid, Nvfp4Grid
from snugfit.quantization.grid import IntegerGrid as Grid
from snugfit.quantization.levels import FLOAT4, FLOAT8
from snugfit.quantization.nearest import round_to_nearest
from snugfit.quantization.search import Search
from snugfit.quantization.solver import solve
from snugfit.quantization.statistics import LayerStatistics
from snugfit.weights import DenseWeight
from tests.helpers.tiny import relative_error

GRID = Grid(4, 32, torch.bfloat16)
GRIDS = [
    *(Grid(bits, size, torch.bfloat16) for bits in (2, 3, 4, 8) for size in (32, 384)),
    Grid(4, 32, torch.float16, symmetric=False),
    Float8Grid(384, torch.bfloat16, None, peak=5.0),
    Float8Grid(256, torch.float32, 32, peak=0.0),  # partial blocks at both edges
    Nvfp4Grid(peak=5.0),
    Mxfp4Grid(),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def correlated(tokens, columns=128):
    return torch.randn(tokens, 16) @ torch.randn(16, columns) + 0.5 * torch.randn(tokens, columns)


def solved(weight, inputs, grid=GRID, targets=None, sparse=False):
    targets = inputs @ weight.T if targets is None else targets
    factor = factorize(inputs.T @ inputs, len(inputs), grid.group_size if grid else len(inputs.T), 4 if sparse else 1)
    return solve(weight, targets.T @ inputs, factor, grid, sparse)


def output_error(quantized, weight, inputs):
    return relative_error(inputs @ quantized.dequantize().T, inputs @ weight.T)


def test_statistics_are_the_plain_products_across_bands_and_batches():
    inputs, targets = torch.randn(50, 600), torch.randn(50, 7)
    statistics = LayerStatistics(600, 7, inputs.device)
    for x, y in zip(inputs.split(20), targets.split(20), strict=True):
        statistics.add(x, y)
    torch.testing.assert_close(statistics.hessian(), inputs.T @ inputs, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(statistics.cross, targets.T @ inputs, atol=1e-4, rtol=1e-5)


def test_small_floats_round_as_torch_and_the_format_define_them():
    values = torch.cat([torch.randn(5000) * scale for scale in (1e-3, 1, 100)]).clamp(-448, 448)
    assert torch.equal(FLOAT8.nearest(values), values.to(torch.float8_e4m3fn).float())
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 5.1, -9.0])
    assert FLOAT4.nearest(ties).tolist() == [0, 1, 1, 2, 2, 4, 4, 6, -6]


def test_the_factor_multiplies_back_to_the_damped_matrix_across_bands():
    inputs = correlated(2000, 600)
    hessian = inputs.T @ inputs
    factor = factorize(hessian.clone(), 2000, 128)
    upper = factor.feedback * factor.pivots
    assert relative_error(upper @ upper.T, hessian[factor.order][:, factor.order] + factor.added.diag()) < 1e-5
    assert all((factor.order[place] // 128 == index).all() for index, place in factor.groups)


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("grid", [GRID, Grid(3, 32, torch.float16, symmetric=False), Nvfp4Grid(4.0)], ids=str)
@pytest.mark.parametrize("pruned", [False, True])
def test_the_native_search_equals_the_one_in_torch(grid, pruned, isa, monkeypatch):
    monkeypatch.setenv("SNUGFIT_ISA", isa)
    aims, lower = torch.randn(32, 150), torch.eye(32) + 0.1 * torch.randn(32, 32).tril(-1)
    search = Search(aims, lower, torch.rand(32), grid.levels, (torch.rand(32, 150) < 0.5).float() if pruned else None)
    candidates = grid.candidates(aims.amin(0), aims.amax(0))
    (levels, chosen), (expected_levels, expected) = search.native(candidates), search.in_torch(candidates)
    assert ((levels == expected_levels).all(0) & (chosen == expected)).sum() >= 148  # a last bit can flip a rounding


def test_the_search_equals_its_definition_written_as_plain_loops():
    size, rows = 20, 3
    shifted, importance = torch.randn(size, rows), torch.rand(size)
    feedback = torch.eye(size) + 0.2 * torch.randn(size, size).triu(1)
    candidates = GRID.candidates(shifted.amin(0), shifted.amax(0))
    levels, (scales, _) = Search(feedback.T @ shifted, feedback.T, importance, GRID.levels).best(candidates)
    for row in range(rows):
        trials = []
        for scale in candidates.steps[:, row].tolist():
            t, q, loss = shifted[:, row], [], 0.0
            for j in range(size):
                x = float(t[j] + sum((t[i] - scale * q[i]) * feedback[i, j] for i in range(j)))
                q.append(min(max(round(x / scale), -8), 7))
                loss += float(importance[j]) * (x - scale * q[j]) ** 2
            trials.append((loss, scale, q))
        assert (scales[row].item(), levels[:, row].tolist()) == min(trials)[1:]


@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_the_solver_halves_the_error_of_rounding_on_unseen_inputs(grid):
    weight, (seen, unseen) = torch.randn(48, 384), correlated(4000, 384).split(2000)
    nearest = round_to_nearest(DenseWeight(weight), grid)
    assert output_error(solved(weight, seen, grid), weight, unseen) < 0.5 * output_error(nearest, weight, unseen)


@pytest.mark.parametrize("grid", [None, *GRIDS[4:]], ids=str)
def test_pruning_keeps_two_of_four_on_every_grid_and_beats_pruning_by_size(grid):
    weight, (seen, unseen) = torch.randn(48, 384), correlated(4000, 384).split(2000)
    pruned, by_size = solved(weight, seen, grid, sparse=True), round_to_nearest(DenseWeight(weight), grid, sparse=True)
    for result in (pruned, by_size):
        assert (result.dequantize().view(-1, 4) != 0).sum(1).max() == 2
    assert output_error(pruned, weight, unseen) < 0.5 * output_error(by_size, weight, unseen)


def test_the_solver_makes_up_for_errors_in_its_inputs():
    weight, original = torch.randn(48, 128), correlated(2000)
    damaged = original * 0.8
    quantized = solved(weight, damaged, targets=original @ weight.T).dequantize()
    assert relative_error(damaged @ quantized.T, original @ weight.T) < 0.05


def test_scales_take_both_signs_unless_told_not_to():
    weight, inputs = torch.randn(48, 128), correlated(500)
    assert (solved(weight, inputs).scales < 0).any()
    positive = Grid(4, 32, torch.bfloat16, positive_scales=True)
    assert (solved(weight, inputs, positive).scales > 0).all()
    assert (round_to_nearest(DenseWeight(weight), positive).scales > 0).all()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_zero_rows_zero_groups_and_dead_or_equal_channels_stay_finite(bits, dtype):
    weight, inputs, grid = torch.randn(48, 128), correlated(500), Grid(bits, 32, dtype)
    weight[3], weight[:, 32:64] = 0, 0
    inputs[:, 5], inputs[:, 96:], inputs[:, 7] = 0, 0, inputs[:, 8]
    for quantized in (solved(weight, inputs, grid), round_to_nearest(DenseWeight(weight), grid)):
        assert quantized.scales.isfinite().all() and quantized.scales.all()
        assert not quantized.dequantize()[3].any()
        assert output_error(quantized, weight, inputs) < 0.12


def test_five_tokens_raise_the_damping_and_do_little_harm():
    weight, seen, unseen = torch.randn(48, 128), correlated(5), torch.randn(500, 128)
    assert factorize(seen.T @ seen, 5, 32).damping == pytest.approx(0.256)
    assert output_error(solved(weight, seen), weight, unseen) < 0.12


def test_damping_rises_until_the_factorisation_succeeds():
    hessian = torch.eye(300)
    hessian[0, 1] = hessian[1, 0] = 1.08  # as rounding might leave it: not positive definite
    hessian[5, 299] = hessian[299, 5] = 0.5
    factor = factorize(hessian.clone(), 1000, 300)
    upper = factor.feedback * factor.pivots
    assert factor.damping == pytest.approx(0.1)
    torch.testing.assert_close(upper @ upper.T, hessian + factor.added.diag())


def test_inputs_that_are_all_zero_give_no_factor():
    assert factorize(torch.zeros(128, 128), 500, 32) is None
