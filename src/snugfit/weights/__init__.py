"""The one description of a weight matrix that formats, quantizers and kernels share."""

from snugfit.weights.base import DenseWeight, Weight
from snugfit.weights.codebook import CodebookWeight
from snugfit.weights.floating import Float8Weight
from snugfit.weights.integer import IntegerWeight
from snugfit.weights.superblock import SuperblockWeight

__all__ = ["CodebookWeight", "DenseWeight", "Float8Weight", "IntegerWeight", "SuperblockWeight", "Weight"]
