import pytest
import torch

from snugfit.quant.grid import Grid
from snugfit.quant.nearest import round_to_nearest
from snugfit.quant.search import round_group
from snugfit.quant.solver import solve
from snugfit.quant.statistics import Statistics
from snugfit.weights import DenseWeight
from tiny import relative_error

GRID = Grid(4, 32, torch.bfloat16)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def correlated(tokens, columns=128):
    return torch.randn(tokens, 16) @ torch.randn(16, columns) + 0.5 * torch.randn(tokens, columns)


def solved(weight, inputs, grid=GRID, targets=None):
    targets = inputs @ weight.T if targets is None else targets
    return solve(weight, inputs.T @ inputs, targets.T @ inputs, len(inputs), grid)


def output_error(quantized, weight, inputs):
    return relative_error(inputs @ quantized.dequantize().T, inputs @ weight.T)


def test_statistics_are_the_plain_products_across_bands_and_batches():
    inputs, targets = torch.randn(50, 600), torch.randn(50, 7)
    statistics = Statistics(600, 7, inputs.device)
    for x, y in zip(inputs.split(20), targets.split(20), strict=True):
        statistics.add(x, y)
    torch.testing.assert_close(statistics.gram(), inputs.T @ inputs, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(statistics.cross, targets.T @ inputs, atol=1e-4, rtol=1e-5)


def test_the_search_equals_its_definition_written_as_plain_loops():
    size, rows = 20, 3
    target, carried, importance = torch.randn(size, rows), 0.1 * torch.randn(size, rows), torch.rand(size)
    feedback = torch.eye(size) + 0.2 * torch.randn(size, size).triu(1)
    levels, scales = round_group(target, carried, feedback, importance, GRID)
    shifted = target + torch.linalg.inv(feedback.T) @ carried
    candidates = GRID.candidate_scales(shifted.amin(0), shifted.amax(0))
    for row in range(rows):
        trials = []
        for scale in candidates[:, row].tolist():
            t, q, loss = shifted[:, row], [], 0.0
            for j in range(size):
                x = float(t[j] + sum((t[i] - scale * q[i]) * feedback[i, j] for i in range(j)))
                q.append(min(max(round(x / scale), -8), 7))
                loss += float(importance[j]) * (x - scale * q[j]) ** 2
            trials.append((loss, scale, q))
        assert (scales[row].item(), levels[:, row].tolist()) == min(trials)[1:]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group_size", [32, 384])
def test_the_solver_halves_the_error_of_rounding_on_unseen_inputs(bits, group_size):
    weight, (seen, unseen) = torch.randn(48, 384), correlated(4000, 384).split(2000)
    grid = Grid(bits, group_size, torch.bfloat16)
    solution = solved(weight, seen, grid)
    assert solution.fallback is None
    nearest = round_to_nearest(DenseWeight(weight), grid)
    assert output_error(solution.weight, weight, unseen) < 0.5 * output_error(nearest, weight, unseen)


def test_the_solver_makes_up_for_errors_in_its_inputs():
    weight, original = torch.randn(48, 128), correlated(2000)
    damaged = original * 0.8
    quantized = solved(weight, damaged, targets=original @ weight.T).weight.dequantize()
    assert relative_error(damaged @ quantized.T, original @ weight.T) < 0.05


def test_scales_take_both_signs_unless_told_not_to():
    weight, inputs = torch.randn(48, 128), correlated(500)
    assert (solved(weight, inputs).weight.scales < 0).any()
    positive = Grid(4, 32, torch.bfloat16, positive_scales=True)
    assert (solved(weight, inputs, positive).weight.scales > 0).all()
    assert (round_to_nearest(DenseWeight(weight), positive).scales > 0).all()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_zero_rows_zero_groups_and_dead_or_equal_channels_stay_finite(bits, dtype):
    weight, inputs, grid = torch.randn(48, 128), correlated(500), Grid(bits, 32, dtype)
    weight[3], weight[:, 32:64] = 0, 0
    inputs[:, 5], inputs[:, 96:], inputs[:, 7] = 0, 0, inputs[:, 8]
    for quantized in (solved(weight, inputs, grid).weight, round_to_nearest(DenseWeight(weight), grid)):
        assert quantized.scales.isfinite().all() and quantized.scales.all()
        assert not quantized.dequantize()[3].any()
        assert output_error(quantized, weight, inputs) < 0.12


def test_five_tokens_raise_the_damping_and_do_little_harm():
    weight, unseen = torch.randn(48, 128), torch.randn(500, 128)
    solution = solved(weight, correlated(5))
    assert solution.fallback == "damping raised to 0.256"
    assert output_error(solution.weight, weight, unseen) < 0.12


def test_damping_rises_until_the_factorisation_succeeds():
    weight, gram = torch.randn(8, 32), torch.eye(32)
    gram[0, 1] = gram[1, 0] = 1.08  # as rounding might leave it: not positive definite
    assert solve(weight, gram, weight @ gram, 1000, GRID).fallback == "damping raised to 0.1"


def test_inputs_that_are_all_zero_fall_back_to_plain_rounding():
    weight = torch.randn(48, 128)
    solution = solved(weight, torch.zeros(500, 128))
    assert "rounded to nearest" in solution.fallback
    assert torch.equal(solution.weight.words, round_to_nearest(DenseWeight(weight), GRID).words)
