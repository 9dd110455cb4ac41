"""Tells the user of matrices that stay in float because they are no linear layers of the blocks."""

import logging
from collections.abc import Collection
from math import prod

from snugfit.architectures.meta_model import MetaModel
from snugfit.formats.layouts.names import is_router

log = logging.getLogger(__name__)

_MIN_SHARE = 0.02  # of the parameters. Short convolutions and position embeddings are less.


def warn_of_unreached(meta_model: MetaModel, quantized: Collection[str]) -> None:
    """It passes over what stays in float in every model, and what a recipe can choose."""
    layers = [*quantized, meta_model.embedding_name, meta_model.head_name]
    for index, block_name in enumerate(meta_model.block_names):
        layers += [f"{block_name}.{name}" for name, _ in meta_model.linears(index)]
    reached = {meta_model.entries[f"{layer}.weight"] for layer in layers}

    sizes = {}
    for name, entry in meta_model.entries.items():
        is_matrix = len(entry.shape) > 1 and entry not in reached
        if is_matrix and not is_router(name) and not meta_model.spec.is_vision(name):
            sizes[entry] = prod(entry.shape)
    share = sum(sizes.values()) / sum(prod(entry.shape) for entry in set(meta_model.entries.values()))
    if share >= _MIN_SHARE:
        log.warning(
            "%.0f%% of the parameters stay in float, since they are not in linear layers of %s. The largest is %s.",
            100 * share,
            meta_model.blocks_name,
            max(sizes, key=lambda entry: sizes[entry]).name,
        )
