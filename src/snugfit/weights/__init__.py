"""The one description of a weight matrix that formats, quantizers and kernels share."""

from snugfit.weights.base import DenseWeight, Weight
from snugfit.weights.integer import IntegerWeight

__all__ = ["DenseWeight", "IntegerWeight", "Weight"]
