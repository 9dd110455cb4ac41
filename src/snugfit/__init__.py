"""snugfit makes an open language model fit your hardware, and proves that it still works.

The names in `__all__` are the public API. Everything else may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from snugfit.utils.errors import DoesNotFitError, InputError, NumericalError, RankError, SnugfitError

if TYPE_CHECKING:
    from snugfit.compression.pipeline import compress
    from snugfit.compression.report import Estimate, Report
    from snugfit.conversion.convert import Conversion, convert
    from snugfit.conversion.inspection import Inspection, inspect
    from snugfit.engine.api import Model, load
    from snugfit.engine.text import Answer
    from snugfit.evaluation.benchmark import Speed, bench
    from snugfit.evaluation.comparison.side_by_side import Comparison, Scores, eval
    from snugfit.evaluation.verification.verdict import Verdict
    from snugfit.evaluation.verification.verify import verify
    from snugfit.planner.api import plan
    from snugfit.planner.report import Plan

__all__ = [
    "Answer",
    "Comparison",
    "Conversion",
    "DoesNotFitError",
    "Estimate",
    "InputError",
    "Inspection",
    "Model",
    "NumericalError",
    "Plan",
    "RankError",
    "Report",
    "Scores",
    "SnugfitError",
    "Speed",
    "Verdict",
    "bench",
    "compress",
    "convert",
    "eval",
    "inspect",
    "load",
    "plan",
    "verify",
]

# Most of these import torch, which takes seconds, so they load on first use.
_LAZY = {
    "Answer": "engine.text",
    "Comparison": "evaluation.comparison.side_by_side",
    "Conversion": "conversion.convert",
    "Estimate": "compression.report",
    "Inspection": "conversion.inspection",
    "Model": "engine.api",
    "Plan": "planner.report",
    "Report": "compression.report",
    "Scores": "evaluation.comparison.side_by_side",
    "Speed": "evaluation.benchmark",
    "Verdict": "evaluation.verification.verdict",
    "bench": "evaluation.benchmark",
    "compress": "compression.pipeline",
    "convert": "conversion.convert",
    "eval": "evaluation.comparison.side_by_side",
    "inspect": "conversion.inspection",
    "load": "engine.api",
    "plan": "planner.api",
    "verify": "evaluation.verification.verify",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("snugfit")
    if name not in _LAZY:
        raise AttributeError(f"module 'snugfit' has no attribute {name!r}")
    return getattr(import_module(f"snugfit.{_LAZY[name]}"), name)
