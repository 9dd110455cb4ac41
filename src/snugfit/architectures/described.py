"""A skeleton from config.json alone, for a model whose weights are not at hand."""

import logging
import os

import torch

from snugfit.architectures.building import build_model
from snugfit.architectures.families import family_of
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.described import DescribedCheckpoint
from snugfit.checkpoint.header import TORCH_NAMES, StoredTensor
from snugfit.checkpoint.locate import is_hub_name
from snugfit.formats.codecs.tensors import DTYPES
from snugfit.formats.layouts import Catalog

log = logging.getLogger(__name__)


def meta_model_without_download(model: str | os.PathLike[str], trust_remote_code: bool) -> MetaModel | None:
    """None for a folder that has its weights."""
    checkpoint = DescribedCheckpoint(model, separate_vision_encoder=False)
    if checkpoint.weight_files and not is_hub_name(model):
        return None
    for holder in (checkpoint.config, checkpoint.config.get("text_config") or {}):
        if holder.pop("quantization_config", None):
            log.warning("%s is quantized. Without its weights, the figures are those for its original.", model)
    dtype = DTYPES[Catalog(checkpoint).model_dtype]
    built = build_model(checkpoint, family_of(checkpoint), dtype, trust_remote_code)
    names: dict[torch.dtype, str] = {DTYPES[name]: name for name in TORCH_NAMES}
    tied = getattr(built.config, "tie_word_embeddings", False)
    checkpoint.tensors = {
        name: StoredTensor(names[tensor.dtype], tuple(tensor.shape), checkpoint.folder, 0)
        for name, tensor in built.state_dict().items()
        if not (tied and name == "lm_head.weight")
    }
    return MetaModel(checkpoint, trust_remote_code, built)
