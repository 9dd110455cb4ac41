"""Builds a MetaModel from config.json alone, for a model whose weights have not been downloaded."""

import logging
import os
from pathlib import Path

import torch

from snugfit.architectures.building import build_model
from snugfit.architectures.dry_pass.model_spec import model_spec, require_runnable
from snugfit.architectures.experts import separate_experts
from snugfit.architectures.linears import transposed_weights
from snugfit.architectures.meta_model import MetaModel
from snugfit.architectures.name_map import tied_groups
from snugfit.checkpoint.described import DescribedCheckpoint
from snugfit.checkpoint.header import TORCH_NAMES, StoredTensor
from snugfit.checkpoint.locate import is_hub_name
from snugfit.formats.codecs.tensors import DTYPES
from snugfit.formats.layouts import Catalog
from snugfit.formats.layouts.catalog import OLD_CONFIGS

log = logging.getLogger(__name__)


def refuse_before_download(model: str | os.PathLike[str], must_run: bool, trust_remote_code: bool = False) -> None:
    """Raises for a model on the hub that snugfit cannot open, or cannot run. Its config.json is enough to tell."""
    if not is_hub_name(model):
        return
    checkpoint = DescribedCheckpoint(model, separate_vision_encoder=False)
    spec = model_spec(checkpoint, trust_remote_code)
    if must_run:
        require_runnable(spec, checkpoint)


def meta_model_without_download(model: str | os.PathLike[str], trust_remote_code: bool) -> MetaModel | None:
    """Returns None for a local folder that has its weights."""
    checkpoint = DescribedCheckpoint(model, separate_vision_encoder=False)
    if checkpoint.weight_files and not is_hub_name(model):
        return None
    if Catalog(checkpoint).config:
        log.warning("%s is quantized. Without its weights, the figures are those for its original.", model)
    return described_meta_model(checkpoint.folder, trust_remote_code)


def described_meta_model(folder: Path, trust_remote_code: bool, only_experts: set[int] | None = None) -> MetaModel:
    """The model as it would be in floats, whatever weights the folder has."""
    checkpoint = DescribedCheckpoint(folder, separate_vision_encoder=False)
    for section in (checkpoint.config, checkpoint.config.get("text_config") or {}):
        section.pop("quantization_config", None)
        section.pop("compression_config", None)
    checkpoint.files -= set(OLD_CONFIGS)
    dtype = DTYPES[Catalog(checkpoint).model_dtype]
    built = build_model(checkpoint, dtype, trust_remote_code)
    separate_experts(built, only_experts)

    # The checkpoint is given the headers that the model would have if it were saved.
    dtype_names: dict[torch.dtype, str] = {DTYPES[name]: name for name in TORCH_NAMES}
    tied = {name for _, *others in tied_groups(built) for name in others}
    transposed = transposed_weights(built)
    tensors = {}
    for name, tensor in built.state_dict().items():
        if name in tied:
            continue
        shape = tensor.T.shape if name in transposed else tensor.shape
        tensors[name] = StoredTensor(dtype_names[tensor.dtype], tuple(shape), checkpoint.folder, 0)
    checkpoint.tensors = tensors
    return MetaModel(checkpoint, trust_remote_code, built)
