"""Opens a model as the engine runs it: with its adapters beside the base's weights."""

import os
from collections.abc import Sequence

from snugfit.architectures.adapters.unmerged import with_named_adapters, with_own_adapter
from snugfit.architectures.described import described_meta_model, meta_model_without_download
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.adapters.adapter import Adapter
from snugfit.checkpoint.described import DescribedCheckpoint
from snugfit.checkpoint.reader import Checkpoint


def unmerged_model(checkpoint: Checkpoint) -> MetaModel:
    if checkpoint.base is None:
        return MetaModel(checkpoint)
    return with_own_adapter(checkpoint, MetaModel(checkpoint.base))


def planned_model(
    model: str | os.PathLike[str], lora_modules: Sequence[tuple[str, str]], is_merged: bool
) -> MetaModel | None:
    """For a plan, which downloads only adapters' weights. It is None if the model will run with none."""
    described = DescribedCheckpoint(model, separate_vision_encoder=False)
    if not lora_modules and (is_merged or not described.adapter):
        return None
    if described.base is None:
        base = meta_model_without_download(model, trust_remote_code=False)
        return with_named_adapters(base or MetaModel(Checkpoint(model, separate_vision_encoder=False)), lora_modules)

    Adapter.open(model)  # this downloads its weights
    described = DescribedCheckpoint(model, separate_vision_encoder=False)
    base = described_meta_model(described.folder, trust_remote_code=False)
    return with_named_adapters(with_own_adapter(described, base), lora_modules)
