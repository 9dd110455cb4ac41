"""One GGUF file. Symmetric groups of 32 with float16 scales are Q4_0 and Q8_0 exactly."""

import logging
from collections.abc import Iterable, Sequence
from math import prod
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.output import GGUF_FILE
from snugfit.conversion.compatibility.plan import Move, Plan
from snugfit.conversion.gguf.comparison import compare
from snugfit.conversion.gguf.translation import translate
from snugfit.formats.codecs.tensors import DTYPES
from snugfit.model.generation_config import generation_stop_tokens
from snugfit.model.rotary import frequency_divisors
from snugfit.model.tokenizer import Tokenizer
from snugfit.utils.errors import InputError
from snugfit.weights import IntegerWeight, Weight

log = logging.getLogger(__name__)

PROBLEMS_KEY = "snugfit.problems"

Type = gguf.GGMLQuantizationType
_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}


class GgufFile:
    """Making one checks that the model can be written, and that llama.cpp will give its tokenizer's ids."""

    def __init__(self, source: MetaModel, plan: Plan) -> None:
        self.source = source
        self.config = source.config
        folder = source.checkpoint.folder
        model_type = source.model.config.model_type
        if model_type not in _ARCHITECTURES:
            raise InputError(f"GGUF can be written for {', '.join(_ARCHITECTURES)}, and {folder} is {model_type}.")
        self.architecture = _ARCHITECTURES[model_type]
        rope = self.config.rope_parameters["rope_type"]
        if rope not in ("default", "linear", "llama3") or (
            rope == "llama3" and self.architecture != gguf.MODEL_ARCH.LLAMA
        ):
            raise InputError(f"GGUF cannot be written for {folder}, which has {rope} rope scaling.")
        if (getattr(self.config, "sliding_window", None) or torch.inf) < self.config.max_position_embeddings:
            self.context = (
                self.config.sliding_window
            )  # llama.cpp does not slide for these, so stop where it would begin
        else:
            self.context = self.config.max_position_embeddings
        tokenizer = Tokenizer(source)
        self.vocabulary = translate(tokenizer, generation_stop_tokens(source))
        self.notes = compare(self.vocabulary, tokenizer)
        self.names = gguf.get_tensor_name_map(self.architecture, self.config.num_hidden_layers)
        self.moves = [move for move in plan.moves if move.source.name not in source.unknown]

    @property
    def nbytes(self) -> int:
        return sum(map(_size, self.moves))

    def write(self, folder: Path, weights: Iterable[Weight], failure: Sequence[str] = ()) -> int:
        """`weights` are those of `moves`, on their target grids. Returns the file's size.

        `failure` holds the reasons why the model failed its verification, if it did.
        """
        for note in self.notes:
            log.warning("%s", note)
        writer = gguf.GGUFWriter(folder / GGUF_FILE, gguf.MODEL_ARCH_NAMES[self.architecture])
        self._describe(writer)
        if failure:
            writer.add_array(PROBLEMS_KEY, list(failure))
        self.vocabulary.add_to(writer)
        divisors = frequency_divisors(self.source) if self.config.rope_parameters["rope_type"] == "llama3" else None
        if divisors is not None:
            writer.add_tensor_info("rope_freqs.weight", divisors.shape, np.dtype(np.float32), divisors.nbytes)
        for move in self.moves:
            name = self.names.get_name(move.target.name, try_suffixes=(".weight", ".bias"))
            writer.add_tensor_info(str(name), move.target.shape, np.dtype(np.float32), _size(move), _type(move))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        if divisors is not None:
            writer.write_tensor_data(divisors.numpy())
        for move, weight in zip(self.moves, weights, strict=True):
            writer.write_tensor_data(
                self._paired_rows(move, _encoded(move, weight)).contiguous().view(torch.uint8).numpy()
            )
        writer.close()
        return (folder / GGUF_FILE).stat().st_size

    def _describe(self, writer: gguf.GGUFWriter) -> None:
        config, dim = self.config, self.source.head_dim
        writer.add_context_length(self.context)
        writer.add_vocab_size(config.vocab_size)
        writer.add_embedding_length(config.hidden_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(dim)
        writer.add_value_length(dim)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(dim)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
        if config.rope_parameters["rope_type"] == "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(config.rope_parameters["factor"])
        commonest = max(map(_type, self.moves), key=lambda kind: sum(_size(m) for m in self.moves if _type(m) == kind))
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if commonest == Type.F32 else f"MOSTLY_{commonest.name}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)

    def _paired_rows(self, move: Move, rows: Tensor) -> Tensor:
        """llama.cpp's Llama rotates neighbouring values of a head, where transformers rotates its two halves."""
        if self.architecture != gguf.MODEL_ARCH.LLAMA or not any(f".{x}_proj." in move.target.name for x in "qk"):
            return rows
        return rows.unflatten(0, (-1, 2, self.source.head_dim // 2)).transpose(1, 2).flatten(0, 2)


def _type(move: Move) -> Type:
    if scheme := move.target.scheme:
        return Type.Q4_0 if scheme.bits == 4 else Type.Q8_0
    return getattr(Type, str(move.dtype)) if len(move.target.shape) == 2 else Type.F32


def _size(move: Move) -> int:
    block, size = gguf.GGML_QUANT_SIZES[_type(move)]
    return prod(move.target.shape) // block * size


def _encoded(move: Move, weight: Weight) -> Tensor:
    if not (move.target.scheme and isinstance(weight, IntegerWeight)):
        return weight.dequantize(DTYPES[_type(move).name])
    codes = weight.codes().unflatten(1, (-1, 32))
    packed = codes[..., :16] | codes[..., 16:] << 4 if weight.bits == 4 else codes ^ 0x80
    return torch.cat([weight.scales.half().contiguous().view(torch.uint8).unflatten(1, (-1, 2)), packed], -1).flatten(1)
