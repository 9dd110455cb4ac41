import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from snugfit.kernels.cpu.kernels import instruction_sets
from snugfit.quantization.factor import factorize
from snugfit.quantization.floats import Float8Grid, Mxfp4Grid, Nvfp4Grid
from snugfit.quantization.grid import IntegerGrid
from snugfit.quantization.levels import FLOAT4, FLOAT8
from snugfit.quantization.nearest import round_to_nearest
from snugfit.quantization.regression import ridge_regression
from snugfit.quantization.row_feedback import MAX_FEEDBACK_ROWS, RowFactor, feedback_slices
from snugfit.quantization.search import Search
from snugfit.quantization.solver import solve
from snugfit.quantization.statistics import LayerStatistics
from snugfit.weights import DenseWeight
from tests.helpers.tiny import relative_error

GRID = IntegerGrid(4, 32, torch.bfloat16)
SYMMETRIC_GRIDS = [IntegerGrid(bits, size, torch.bfloat16) for bits in (2, 3, 4, 8) for size in (32, 384)]
GRIDS = [
    *SYMMETRIC_GRIDS,
    IntegerGrid(4, 32, torch.float16, symmetric=False),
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


def solved(weight, inputs, grid=GRID, targets=None, sparse=False, output_hessian=None):
    tokens, columns = inputs.shape
    if targets is not None:
        with ridge_regression(inputs.T @ inputs, tokens) as regression:
            weight = regression.fit(targets.T @ inputs, weight)
    group_size = grid.group_size if grid else columns
    factor = factorize(inputs.T @ inputs, tokens, group_size, run_length=4 if sparse else 1)
    row_factor = None if output_hessian is None else RowFactor.of(output_hessian, weight.square().mean(1))
    return solve(weight, factor, grid, sparse, row_factor)


def output_error(quantized, weight, inputs):
    return relative_error(inputs @ quantized.dequantize().T, inputs @ weight.T)


def test_statistics_are_the_plain_products_across_blocks_and_batches():
    inputs = torch.randn(50, 600)
    targets = torch.randn(50, 7)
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


def test_the_factor_multiplies_back_to_the_dampened_hessian_across_blocks():
    inputs = correlated(2000, 600)
    hessian = inputs.T @ inputs
    factor = factorize(hessian.clone(), tokens=2000, group_size=128)
    upper = factor.unit_cholesky * factor.cholesky_diagonal
    dampened = hessian[factor.order][:, factor.order] + factor.added_diagonal.diag()
    assert relative_error(upper @ upper.T, dampened) < 1e-5
    assert all((factor.order[group.columns] // 128 == group.number).all() for group in factor.groups)


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("grid", [GRID, IntegerGrid(3, 32, torch.float16, symmetric=False), Nvfp4Grid(4.0)], ids=str)
@pytest.mark.parametrize("pruned", [False, True])
def test_the_native_search_equals_the_one_in_torch(grid, pruned, isa, monkeypatch):
    monkeypatch.setenv("SNUGFIT_ISA", isa)
    propagated = torch.randn(32, 150)
    cholesky = torch.eye(32) + 0.1 * torch.randn(32, 32).tril(-1)
    importance = torch.rand(32)
    mask = (torch.rand(32, 150) < 0.5).float() if pruned else None
    search = Search(propagated, cholesky, importance, grid.levels, mask)
    candidates = grid.candidates(propagated.amin(0), propagated.amax(0))
    levels, best_index = search.native(candidates)
    expected_levels, expected_index = search.in_torch(candidates)
    rows_agree = (levels == expected_levels).all(0) & (best_index == expected_index)
    assert rows_agree.sum() >= 148  # a last bit can flip a rounding


def test_the_search_equals_its_definition_written_as_plain_loops():
    size = 20
    rows = 3
    target = torch.randn(size, rows)
    importance = torch.rand(size)
    cholesky = torch.eye(size) + 0.2 * torch.randn(size, size).triu(1)
    candidates = GRID.candidates(target.amin(0), target.amax(0))
    levels, params = Search(cholesky.T @ target, cholesky.T, importance, GRID.levels).best(candidates)
    for row in range(rows):
        trials = []
        for scale in candidates.scales[:, row].tolist():
            t = target[:, row]
            q = []
            loss = 0.0
            for j in range(size):
                x = float(t[j] + sum((t[i] - scale * q[i]) * cholesky[i, j] for i in range(j)))
                q.append(min(max(round(x / scale), -8), 7))
                loss += float(importance[j]) * (x - scale * q[j]) ** 2
            trials.append((loss, scale, q))
        assert (params.scales[row].item(), levels[:, row].tolist()) == min(trials)[1:]


@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_the_solver_halves_the_error_of_rounding_on_held_out_inputs(grid):
    weight = torch.randn(48, 384)
    calibration, held_out = correlated(4000, 384).split(2000)
    nearest = round_to_nearest(DenseWeight(weight), grid)
    quantized = solved(weight, calibration, grid)
    assert output_error(quantized, weight, held_out) < 0.5 * output_error(nearest, weight, held_out)


@pytest.mark.parametrize("grid", [None, *GRIDS[4:]], ids=str)
def test_pruning_keeps_two_of_four_on_every_grid_and_beats_pruning_by_magnitude(grid):
    weight = torch.randn(48, 384)
    calibration, held_out = correlated(4000, 384).split(2000)
    pruned = solved(weight, calibration, grid, sparse=True)
    by_magnitude = round_to_nearest(DenseWeight(weight), grid, sparse=True)
    for result in (pruned, by_magnitude):
        assert (result.dequantize().view(-1, 4) != 0).sum(1).max() == 2
    assert output_error(pruned, weight, held_out) < 0.5 * output_error(by_magnitude, weight, held_out)


def test_the_solver_makes_up_for_errors_in_its_inputs():
    weight = torch.randn(48, 128)
    original = correlated(2000)
    damaged = original * 0.8
    quantized = solved(weight, damaged, targets=original @ weight.T).dequantize()
    assert relative_error(damaged @ quantized.T, original @ weight.T) < 0.05


def test_scales_take_both_signs_unless_told_not_to():
    weight = torch.randn(48, 128)
    inputs = correlated(500)
    assert (solved(weight, inputs).scales < 0).any()
    positive = IntegerGrid(4, 32, torch.bfloat16, positive_scales=True)
    assert (solved(weight, inputs, positive).scales > 0).all()
    assert (round_to_nearest(DenseWeight(weight), positive).scales > 0).all()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_zero_rows_zero_groups_and_dead_or_equal_channels_stay_finite(bits, dtype):
    weight = torch.randn(48, 128)
    inputs = correlated(500)
    grid = IntegerGrid(bits, 32, dtype)
    weight[3] = 0
    weight[:, 32:64] = 0
    inputs[:, 5] = 0
    inputs[:, 96:] = 0
    inputs[:, 7] = inputs[:, 8]
    for quantized in (solved(weight, inputs, grid), round_to_nearest(DenseWeight(weight), grid)):
        assert quantized.scales.isfinite().all() and quantized.scales.all()
        assert not quantized.dequantize()[3].any()
        assert output_error(quantized, weight, inputs) < 0.12


def test_five_tokens_raise_the_dampening_and_do_little_harm():
    weight = torch.randn(48, 128)
    calibration = correlated(5)
    held_out = torch.randn(500, 128)
    assert factorize(calibration.T @ calibration, tokens=5, group_size=32).dampening == pytest.approx(0.256)
    assert output_error(solved(weight, calibration), weight, held_out) < 0.12


def test_dampening_rises_until_the_factorization_succeeds():
    hessian = torch.eye(300)
    # Not positive definite, as rounding might leave it.
    hessian[0, 1] = 1.08
    hessian[1, 0] = 1.08
    hessian[5, 299] = 0.5
    hessian[299, 5] = 0.5
    factor = factorize(hessian.clone(), tokens=100_000, group_size=300)
    upper = factor.unit_cholesky * factor.cholesky_diagonal
    assert factor.dampening == pytest.approx(0.1)
    torch.testing.assert_close(upper @ upper.T, hessian + factor.added_diagonal.diag())


def test_inputs_that_are_all_zero_give_no_factor():
    assert factorize(torch.zeros(128, 128), tokens=500, group_size=32) is None


@pytest.mark.parametrize("grid", [grid for grid in GRIDS if grid.rows_per_scale == 1], ids=str)
def test_feedback_between_rows_moves_errors_to_where_the_output_is_least_sensitive(grid):
    weight = torch.randn(100, 384)
    inputs = correlated(2000, 384)
    gradients = torch.randn(1000, 8) @ torch.randn(8, 100) + 0.5 * torch.randn(1000, 100)

    def loss(quantized):
        return (gradients @ (quantized.dequantize() - weight) @ inputs.T).square().mean()

    with_feedback = solved(weight, inputs, grid, output_hessian=gradients.T @ gradients)
    assert loss(with_feedback) < 0.5 * loss(solved(weight, inputs, grid))


def test_rows_that_do_not_interact_are_rounded_as_without_feedback_and_stay_sparse():
    weight = torch.randn(50, 128)
    inputs = correlated(1000)
    with_feedback = solved(weight, inputs, sparse=True, output_hessian=torch.rand(50).diag()).dequantize()
    assert (with_feedback == solved(weight, inputs, sparse=True).dequantize()).float().mean() > 0.98
    assert ((with_feedback.view(-1, 4) == 0).sum(1) >= 2).all()


@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf])
def test_an_output_hessian_with_no_information_gives_no_factor(value):
    assert RowFactor.of(torch.full((8, 8), value), torch.ones(8)) is None


@given(rows=st.integers(1, 60000))
def test_feedback_slices_cover_each_row_once_within_their_limit(rows):
    slices = feedback_slices(rows)
    assert [row for part in slices for row in range(part.start, part.stop)] == list(range(rows))
    assert all(part.stop - part.start <= MAX_FEEDBACK_ROWS for part in slices)
