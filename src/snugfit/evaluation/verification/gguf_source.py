"""A GGUF beside its source. It may hold only the language model, and it states only a part of the config."""

import copy
import math
import re
from dataclasses import replace
from typing import Any

import torch

from snugfit.architectures.building import has_text_class
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.reader import Checkpoint
from snugfit.config.scheme import Scheme
from snugfit.evaluation.verification.findings import Findings
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts.names import is_vision

_LANGUAGE_MODEL = re.compile(r"^(model\.(language_model|text_model)\.|language_model\.model\.)")
_BY_TOKEN = ("embed_tokens.weight", "lm_head.weight")
# Any other key that matters changes a tensor's shape, or the logits of a short text.
_OF_LONG_CONTEXTS = ("max_position_embeddings", "sliding_window")


def comparable_source(model: MetaModel, source: MetaModel) -> MetaModel:
    """The source without what the GGUF leaves out: its encoders, and rows of the embedding that no token has."""
    if not model.checkpoint.is_gguf:
        return source
    checkpoint = source.checkpoint
    if "text_config" in checkpoint.config and not model.takes_images:
        checkpoint = _language_model(checkpoint, source.config, model.config.model_type)
    elif checkpoint.config.get("audio_config"):
        checkpoint = _without_audio(source)
    if model.config.vocab_size < source.config.vocab_size:
        checkpoint = _with_vocabulary(checkpoint, model.config.vocab_size)
    if checkpoint is source.checkpoint:
        return source
    return MetaModel(checkpoint, source.trust_remote_code)


def stored_scheme(model: MetaModel, entry: Entry) -> Scheme | None:
    """The entry's scheme, or one as precise as the GGUF type that it was dequantized from."""
    tensor = model.checkpoint.tensors.get(entry.tensors[0]) if entry.tensors else None
    if entry.scheme or tensor is None or tensor.dequantized is None:
        return entry.scheme
    bits = 8 * tensor.dequantized.nbytes // math.prod(tensor.shape)
    return Scheme(bits=min(max(bits, 2), 8), group_size=None)


def compare_stated_configs(model: MetaModel, source: MetaModel, findings: Findings) -> None:
    """Compares what a short text cannot show."""
    for key in _OF_LONG_CONTEXTS:
        value = getattr(model.config, key, None) or None
        source_value = getattr(source.config, key, None) or None
        if value != source_value:
            findings.warnings.append(f"{key} is {value}, and in the source {source_value}.")
    source_buffers = dict(source.model.named_buffers())
    for name, frequencies in model.model.named_buffers():
        expected = source_buffers.get(name)
        if not name.endswith("inv_freq") or expected is None:
            continue
        if frequencies.shape != expected.shape or not torch.allclose(frequencies, expected, rtol=1e-4, atol=0):
            findings.problems.append("RoPE has other frequencies than in the source, which spoils long prompts.")
            return


def _language_model(checkpoint: Checkpoint, text_config: Any, model_type: str) -> Checkpoint:
    """`model_type` is taken where transformers has no class for that language model by itself."""
    config = text_config.to_dict() | {"architectures": None}
    if not has_text_class(config["model_type"]):
        config["model_type"] = model_type
    for key in ("quantization_config", "tie_word_embeddings", "dtype", "torch_dtype"):
        if checkpoint.config.get(key) is not None:
            config[key] = checkpoint.config[key]
    result = copy.copy(checkpoint)
    result.config = config
    result.tensors = {}
    for name, tensor in checkpoint.tensors.items():
        if not is_vision(name):
            result.tensors[_LANGUAGE_MODEL.sub("model.", name).removeprefix("language_model.")] = tensor
    return result


def _without_audio(source: MetaModel) -> Checkpoint:
    result = copy.copy(source.checkpoint)
    result.config = result.config | {"audio_config": None}
    result.tensors = {name: tensor for name, tensor in result.tensors.items() if not source.spec.is_audio(name)}
    return result


def _with_vocabulary(checkpoint: Checkpoint, size: int) -> Checkpoint:
    result = copy.copy(checkpoint)
    result.config = copy.deepcopy(checkpoint.config)
    result.config.get("text_config", result.config)["vocab_size"] = size
    result.tensors = dict(checkpoint.tensors)
    for name, tensor in checkpoint.tensors.items():
        if name.endswith(_BY_TOKEN):
            result.tensors[name] = replace(tensor, shape=(size, *tensor.shape[1:]))
    return result
