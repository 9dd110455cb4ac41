"""Runs a model on the Triton kernels where none can launch, as on a machine with no GPU. It prints the slow paths."""

import sys
from unittest.mock import patch

import snugfit
from snugfit.kernels.triton.kernels import TritonKernels
from tests.helpers.tiny import random_ids, relative_error


def main(folder):
    ids = random_ids(40)
    expected = snugfit.load(folder, dtype="float32", load_in_4bit=True).logits(ids)
    with (
        patch("snugfit.model.placed.kernels_for", lambda _, dtype, __, slow_paths: TritonKernels(dtype, slow_paths)),
        patch("snugfit.planner.obstacles.kernels_obstacle", return_value=None),
    ):
        model = snugfit.load(folder, dtype="float16", load_in_4bit=True)
    assert relative_error(model.logits(ids), expected) < 0.01
    print(*model.plan.slow_paths, sep="\n")


if __name__ == "__main__":
    main(sys.argv[1])
