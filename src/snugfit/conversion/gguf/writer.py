"""Writes one GGUF file. Symmetric groups of 32 with float16 scales are exactly Q4_0 or Q8_0."""

import logging
from collections import Counter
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

GgmlType = gguf.GGMLQuantizationType
_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}


class GgufFile:
    """The constructor checks that the model can be written, and that llama.cpp will tokenize as transformers does."""

    def __init__(self, source: MetaModel, plan: Plan) -> None:
        self.source = source
        self.config = source.config
        folder = source.checkpoint.folder
        model_type = source.model.config.model_type
        if model_type not in _ARCHITECTURES:
            raise InputError(f"GGUF can be written for {', '.join(_ARCHITECTURES)}, and {folder} is {model_type}.")
        self.architecture = _ARCHITECTURES[model_type]
        self.head_dim = source.blocks[0].self_attn.head_dim
        self.is_llama = self.architecture == gguf.MODEL_ARCH.LLAMA
        self.rope_type = self.config.rope_parameters["rope_type"]
        rope_types = ("default", "linear", "llama3") if self.is_llama else ("default", "linear")
        if self.rope_type not in rope_types:
            raise InputError(f"GGUF cannot be written for {folder}, which has {self.rope_type} rope scaling.")
        # llama.cpp has no sliding window for these architectures, so the context ends where one would start to slide.
        self.context_length = self.config.max_position_embeddings
        sliding_window = getattr(self.config, "sliding_window", None)
        if sliding_window:
            self.context_length = min(self.context_length, sliding_window)
        tokenizer = Tokenizer(source)
        self.vocabulary = translate(tokenizer, generation_stop_tokens(source))
        self.notes = compare(self.vocabulary, tokenizer)
        self.tensor_names = gguf.get_tensor_name_map(self.architecture, self.config.num_hidden_layers)
        self.moves = [move for move in plan.moves if move.source.name not in source.unused]

    @property
    def nbytes(self) -> int:
        return sum(map(_nbytes, self.moves))

    def write(self, folder: Path, weights: Iterable[Weight], failure: Sequence[str] = ()) -> int:
        """`weights` are those of `moves`, on their target grids. Returns the file's size.

        `failure` holds the reasons why the model failed its verification, if it did.
        """
        for note in self.notes:
            log.warning("%s", note)
        writer = gguf.GGUFWriter(folder / GGUF_FILE, gguf.MODEL_ARCH_NAMES[self.architecture])
        self._add_metadata(writer)
        if failure:
            writer.add_array(PROBLEMS_KEY, list(failure))
        self.vocabulary.add_to(writer)

        # GGUF lists every tensor before any data. llama3 RoPE scaling is stored as a tensor too.
        divisors = frequency_divisors(self.source, self.head_dim) if self.rope_type == "llama3" else None
        if divisors is not None:
            writer.add_tensor_info("rope_freqs.weight", divisors.shape, np.dtype(np.float32), divisors.nbytes)
        for move in self.moves:
            name = self.tensor_names.get_name(move.target.name, try_suffixes=(".weight", ".bias"))
            writer.add_tensor_info(
                name=str(name),
                tensor_shape=move.target.shape,
                tensor_dtype=np.dtype(np.float32),
                tensor_nbytes=_nbytes(move),
                raw_dtype=_ggml_type(move),
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

        if divisors is not None:
            writer.write_tensor_data(divisors.numpy())
        for move, weight in zip(self.moves, weights, strict=True):
            writer.write_tensor_data(self._tensor_bytes(move, weight).numpy())
        writer.close()
        return (folder / GGUF_FILE).stat().st_size

    def _add_metadata(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        head_dim = self.head_dim
        writer.add_context_length(self.context_length)
        writer.add_vocab_size(config.vocab_size)
        writer.add_embedding_length(config.hidden_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(head_dim)
        writer.add_value_length(head_dim)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(head_dim)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
        if self.rope_type == "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(config.rope_parameters["factor"])
        writer.add_file_type(_file_type(self.moves))
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)

    def _tensor_bytes(self, move: Move, weight: Weight) -> Tensor:
        rows = _encoded(move, weight)
        name = move.target.name
        if self.is_llama and (".q_proj." in name or ".k_proj." in name):
            rows = _interleave_head_halves(rows, self.head_dim)
        return rows.contiguous().view(torch.uint8)


def _interleave_head_halves(rows: Tensor, head_dim: int) -> Tensor:
    """RoPE in llama.cpp's Llama pairs adjacent values of a head, where transformers pairs its two halves."""
    halves = rows.unflatten(0, (-1, 2, head_dim // 2))
    return halves.transpose(1, 2).flatten(0, 2)


def _file_type(moves: list[Move]) -> gguf.LlamaFileType:
    """A file is labelled by the tensor type that takes up most of its bytes."""
    bytes_by_type: Counter[GgmlType] = Counter()
    for move in moves:
        bytes_by_type[_ggml_type(move)] += _nbytes(move)
    main_type, _ = bytes_by_type.most_common(1)[0]
    if main_type == GgmlType.F32:
        return gguf.LlamaFileType.ALL_F32
    return gguf.LlamaFileType[f"MOSTLY_{main_type.name}"]


def _ggml_type(move: Move) -> GgmlType:
    scheme = move.target.scheme
    if scheme:
        return GgmlType.Q4_0 if scheme.bits == 4 else GgmlType.Q8_0
    if len(move.target.shape) == 2:
        return getattr(GgmlType, str(move.dtype))
    return GgmlType.F32


def _nbytes(move: Move) -> int:
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[_ggml_type(move)]
    return prod(move.target.shape) // block_size * block_bytes


def _encoded(move: Move, weight: Weight) -> Tensor:
    """The weight's rows in its GGML type. A quantized block is a float16 scale followed by the codes of 32 weights."""
    if not move.target.scheme or not isinstance(weight, IntegerWeight):
        return weight.dequantize(DTYPES[_ggml_type(move).name])
    codes = weight.codes().unflatten(1, (-1, 32))
    if weight.bits == 4:
        low_nibbles = codes[..., :16]
        high_nibbles = codes[..., 16:]
        packed = low_nibbles | (high_nibbles << 4)
    else:
        packed = codes ^ 0x80  # flipping the top bit turns codes with a zero point of 128 into signed bytes
    scale_bytes = weight.scales.half().contiguous().view(torch.uint8).unflatten(1, (-1, 2))
    return torch.cat([scale_bytes, packed], dim=-1).flatten(1)
