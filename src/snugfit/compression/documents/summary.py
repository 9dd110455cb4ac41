"""What a reader asks of a report first: what was saved, how near the limit the loss is, and where it is worst."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from snugfit.architectures.meta_model import MetaModel
from snugfit.evaluation.verification.limits import LIMITS, model_precision


@dataclass(frozen=True)
class Summary:
    saving: float  # the fraction of the source's bytes. It is negative if the model has grown.
    kl_limit: float
    worst_layer: str | None

    @classmethod
    def of(cls, report: Mapping[str, Any], verified: MetaModel) -> "Summary":
        errors = {name: math.inf if error is None else error for name, error in report["layer_errors"].items()}
        # The report does not say which layers are pruned. Even a few bring the KL limit up to the ceiling.
        pruned = set(errors) if report["sparsity"] else set()
        return cls(
            saving=1 - report["bytes"] / report["source_bytes"],
            kl_limit=LIMITS[model_precision(verified, pruned)].kl,
            worst_layer=max(errors, key=errors.__getitem__, default=None),
        )
