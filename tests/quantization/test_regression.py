"""The ridge regression that makes up for the errors of earlier layers."""

import pytest
import torch

from snugfit.quantization.regression import ridge_regression


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def fitted(inputs, targets, prior):
    with ridge_regression(inputs.T @ inputs, len(inputs)) as regression:
        return regression.fit(targets.T @ inputs, prior)


@pytest.mark.parametrize("columns", [1, 100, 256, 600])
def test_it_solves_the_ridge_equations_and_gives_the_hessian_back(columns):
    inputs = torch.randn(2000, columns) * torch.rand(columns)
    cross = torch.randn(7, 2000) @ inputs
    prior = torch.randn(7, columns)
    hessian = (inputs.T @ inputs).triu()
    hessian += hessian.triu(1).T
    borrowed = hessian.clone()
    with ridge_regression(borrowed, len(inputs)) as regression:
        actual = regression.fit(cross, prior)
        ridge = regression.ridge
    expected = torch.linalg.solve((hessian + ridge.diag()).double(), (cross + prior * ridge).double(), left=False)
    torch.testing.assert_close(actual, expected.float(), atol=1e-4, rtol=1e-4)
    assert torch.equal(borrowed, hessian)


def test_a_layer_with_nothing_to_make_up_for_keeps_its_weight():
    inputs = torch.randn(50, 300)
    inputs[:, 0] *= 1000
    inputs[:, 1] = 0
    weight = torch.randn(8, 300)
    assert (fitted(inputs, inputs @ weight.T, weight) - weight).abs().max() < 0.01


def test_noise_in_the_targets_is_hardly_learned_and_a_real_change_is():
    mixing = torch.randn(8, 128)
    inputs, unseen = (torch.randn(2, 512, 8) @ mixing + 0.3 * torch.randn(2, 512, 128)).unbind()
    weight = torch.randn(16, 128)
    true_weight = weight + 0.1 * torch.randn(16, 128)
    targets = inputs @ true_weight.T + 5 * torch.randn(512, 16)

    def error(candidate):
        return (unseen @ (candidate - true_weight).T).norm()

    least_squares = torch.linalg.lstsq(inputs, targets).solution.T
    assert error(fitted(inputs, targets, weight)) < 0.6 * min(error(weight), error(least_squares))


def test_inputs_of_zero_give_no_regression():
    with ridge_regression(torch.zeros(64, 64), tokens=100) as regression:
        assert regression is None
