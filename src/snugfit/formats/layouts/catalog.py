"""Every stored tensor, gathered under the name that it would have in an unquantized checkpoint."""

import re
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from snugfit.checkpoint.header import FLOAT_DTYPES, TORCH_NAMES
from snugfit.checkpoint.jsonfile import read_json
from snugfit.checkpoint.modelopt import CONFIG_FILE as MODELOPT_FILE
from snugfit.checkpoint.modelopt import METHOD as MODELOPT
from snugfit.checkpoint.modelopt import has_other_cache, modelopt_config
from snugfit.checkpoint.reader import CONFIG, Checkpoint
from snugfit.checkpoint.ties import stated_tie
from snugfit.config.scheme import Scheme
from snugfit.formats.layouts import (
    auto_round,
    awq,
    bitsandbytes,
    compressed_tensors,
    compressed_tensors_layers,
    fp8,
    gguf,
    gptq,
    modelopt,
    mxfp4,
    mxfp8,
)
from snugfit.formats.layouts.entry import Entry, StoredLayer
from snugfit.formats.layouts.ignore_list import IgnoreCheck, check_ignore_list
from snugfit.formats.layouts.names import is_vision
from snugfit.utils.errors import InputError

Describe = Callable[[StoredLayer, dict[str, Any]], Entry]

OLD_CONFIGS = ("quantize_config.json", "quant_config.json", MODELOPT_FILE)
_BORROWING_METHODS = (MODELOPT, auto_round.METHOD, mxfp8.METHOD)  # these store layers in the layouts of others
METHODS = ("gptq", "awq", "bitsandbytes", "compressed-tensors", "fp8", "mxfp4", "gguf", *_BORROWING_METHODS)
_METHOD_ALIASES = {"sparseml": "compressed-tensors", "compressed_tensors": "compressed-tensors", "fbgemm_fp8": "fp8"}
_FLOAT_NAMES = {"BF16": "bf16", "F16": "fp16", "F32": "fp32"}
_NOT_PARAMETERS = ("_scale", "_zero_point", "inv_freq", "position_ids")
# A tensor with one of these suffixes shows that its layer is quantized.
_QUANTIZED = re.compile(r"(.+)\.(qweight|SCB|weight\.absmax|weight_packed|weight_scale|weight_scale_inv|bitmask)")
_GGUF_BLOCKS = re.compile(rf"(.+)\.({'|'.join(gguf.SUFFIXES)})")
_PACKED_STACK = re.compile(r"(.+\.experts\.\w+)_blocks")


class Catalog:
    """A checkpoint's entries. The tensors decide what is quantized, as a config's lists of layers are often stale."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.config, self.config_file = _quantization_config(checkpoint)
        self.method = self._stated_method()
        if self.method == MODELOPT:
            modelopt.require_readable(checkpoint, self.config)
        self.quantized = [self._describe(StoredLayer(checkpoint, stem)) for stem in _quantized_stems(checkpoint)]
        if checkpoint.tensors and not self.quantized and self._promises_quantized_weights():
            raise InputError(f"{checkpoint.folder}: the config says {self.method}, but no tensor is quantized.")

        claimed = {name for entry in self.quantized for name in entry.tensors}
        self.entries: dict[str, Entry] = {}
        for name, tensor in checkpoint.tensors.items():
            if name not in claimed:
                self.entries[name] = Entry(name, tensor.shape, (name,))
        self._check_nothing_is_left_over()
        self.entries |= {entry.name: entry for entry in self.quantized}
        self.model_biases: set[str] = set()  # those that the architecture has, which a MetaModel fills in

    def holds(self, entry: Entry) -> bool:
        """Whether the entry is stored as it is, and is not a part of a stored one or made from several."""
        return self.entries.get(entry.name) is entry

    @property
    def format(self) -> str:
        """The quantization method, or for a float checkpoint the dtype of its largest tensor."""
        if self.quantized:
            return self.method or _method_of(self.quantized[0].layout)
        largest = max(self.checkpoint.tensors.values(), key=lambda tensor: tensor.nbytes)
        return _FLOAT_NAMES.get(largest.dtype, largest.dtype.lower())

    @cached_property
    def stated_schemes(self) -> list[Scheme]:
        """Those that the config names, for the methods that have no layout of their own."""
        if self.method == MODELOPT:
            return modelopt.stated_schemes(self.config)
        if self.method == mxfp8.METHOD:
            return [mxfp8.Mxfp8Scheme(activations="dynamic")]
        scheme = auto_round.stated_scheme(self.config) if self.method == auto_round.METHOD else None
        return [scheme] if scheme else []

    @cached_property
    def model_dtype(self) -> str:
        """The dtype that engines will run the model in: the config's, or else one that is stored."""
        config = self.checkpoint.config
        text_config = config.get("text_config") or {}
        stated_names = [section.get(key) for section in (config, text_config) for key in ("dtype", "torch_dtype")]
        for name in stated_names:
            for dtype in FLOAT_DTYPES:
                if TORCH_NAMES[dtype] == name:
                    return dtype
        stored = {tensor.dtype for tensor in self.checkpoint.tensors.values()}
        for dtype in FLOAT_DTYPES:
            if dtype in stored:
                return dtype
        return "F32" if stored else "BF16"

    @property
    def parameters(self) -> list[Entry]:
        """The entries that count towards the number of parameters."""
        excluded: tuple[str, ...] = _NOT_PARAMETERS
        if self.checkpoint.config.get("tie_word_embeddings"):
            excluded += ("lm_head.weight",)
        entries = [entry for name, entry in self.entries.items() if not name.endswith(excluded)]
        return [entry for entry in entries if not self.is_padding_bias(entry)]

    def is_padding_bias(self, entry: Entry) -> bool:
        """Whether this is the bias of zeros that auto-gptq gives to a layer that has none."""
        if not entry.name.endswith(".bias") or entry.name in self.model_biases or is_vision(entry.name):
            return False
        layer = self.entries.get(entry.name.removesuffix("bias") + "weight")
        if layer is None or not layer.layout.startswith("gptq"):
            return False
        config = self.checkpoint.config.get("text_config") or self.checkpoint.config
        if config.get("attention_bias" if "attn" in entry.name else "mlp_bias"):
            return False
        is_alone = f"{layer.stem.rpartition('.')[0]}.o_proj.bias" not in self.entries
        if is_alone and layer.stem.endswith(("q_proj", "k_proj", "v_proj")):  # auto-gptq would have padded o_proj too
            return False
        return not any(self.checkpoint.peek(entry.name, 2**20) or b"")

    @property
    def problems(self) -> list[str]:
        """Faults that snugfit reads around, and other engines may not."""
        if not self.config:
            return []
        label = gptq.label(self.config)
        labelled_v2 = label == "gptq_v2"
        for entry in self.quantized:
            stored_v2 = entry.layout == gptq.V2
            if entry.layout.startswith("gptq") and stored_v2 != labelled_v2:
                return [
                    f"The config says {label} and symmetric, but the zero points of {entry.stem} follow the other "
                    "convention. An engine that trusts the label shifts every weight by one step."
                ]
        return []

    @property
    def warnings(self) -> list[str]:
        warnings = []
        stale_patterns = self._ignore_check.stale_patterns
        if stale_patterns:
            warnings.append(f"The config skips layers that do not exist: {', '.join(stale_patterns[:5])}.")
        if self.method == MODELOPT and has_other_cache(self.config):
            warnings.append(f"The KV cache's scales are for {self.config['kv_cache_quant_algo']}, and are left out.")
        if stated_tie(self.checkpoint.stored_config) and not stated_tie(self.checkpoint.config):
            warnings.append(
                "The config sets tie_word_embeddings, but the stored output layer differs from the embedding. "
                "snugfit and transformers use it, and other engines may not. `snugfit convert` corrects the config."
            )
        return warnings

    @property
    def unlisted_floats(self) -> list[str]:
        """Float layers that a compressed-tensors config says are quantized, which engines then fail to load."""
        groups = self.config.get("config_groups") or {}
        if any("Linear" in group.get("targets", []) for group in groups.values()):
            return self._ignore_check.unlisted_floats
        return []

    @cached_property
    def _ignore_check(self) -> IgnoreCheck:
        return check_ignore_list([str(pattern) for pattern in self.config.get("ignore") or []], self.entries.values())

    def _stated_method(self) -> str | None:
        stated = str(self.config.get("quant_method") or "").lower()
        if not stated and (self.config.get("load_in_4bit") or self.config.get("load_in_8bit")):
            stated = "bitsandbytes"
        method = _METHOD_ALIASES.get(stated, stated)
        if method and method not in METHODS:
            raise InputError(
                f"{self.checkpoint.folder}: weights quantized by {method} cannot be read, only {', '.join(METHODS)}."
            )
        return method or None

    def _promises_quantized_weights(self) -> bool:
        if self.method == compressed_tensors.METHOD:  # it may describe only sparsity or the KV cache
            return bool(self.config.get("config_groups"))
        if self.method == MODELOPT:  # it too may describe only the KV cache
            return bool(self.stated_schemes)
        return self.method is not None

    def _describe(self, layer: StoredLayer) -> Entry:
        describe = self._describer_for(layer)
        try:
            entry = describe(layer, self.config)
        except InputError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError, re.error) as error:
            raise InputError(f"{self.checkpoint.folder}: the quantization config is malformed ({error!r}).") from error
        if self.method not in (None, *_BORROWING_METHODS, _method_of(entry.layout)):
            raise layer.error(f"the config says {self.method}, but the tensors are {_method_of(entry.layout)}")
        return entry

    def _describer_for(self, layer: StoredLayer) -> Describe:
        if self.method == gguf.METHOD:
            return gguf.describe
        if self.method == MODELOPT:
            return partial(modelopt.describe, schemes=self.stated_schemes)
        if self.method == auto_round.METHOD:
            return auto_round.describe
        if layer.stem + mxfp4.BLOCKS in self.checkpoint.tensors:
            return mxfp4.describe
        if layer.has("qweight"):
            # GPTQ packs along the inputs, so its codes are as wide as its scales. AWQ packs along the outputs.
            is_gptq = layer.claim("qweight").shape[-1:] == layer.claim("scales").shape[-1:]
            return gptq.describe if is_gptq else awq.describe
        if layer.has("SCB"):
            return bitsandbytes.describe_8bit
        if layer.has("weight.absmax"):
            return bitsandbytes.describe_4bit
        if self.method != compressed_tensors.METHOD and layer.has("weight"):
            return fp8.describe
        return compressed_tensors_layers.describe

    def _check_nothing_is_left_over(self) -> None:
        """Refuses unclaimed tensors of a quantized layer. A scale that is never read would give wrong weights."""
        folder = self.checkpoint.folder
        quantized_stems = {entry.stem for entry in self.quantized}
        harmless = ("bias", "output_scale", "output_zero_point", "input_scale_ub")
        for name in self.entries:
            stem, _, suffix = name.replace(".weight.", ".weight_").rpartition(".")
            if stem in quantized_stems and suffix not in harmless:
                raise InputError(f"{folder}: {name} is no part of any layout that snugfit knows.")
            dtype = self.checkpoint.tensors[name].dtype
            if suffix == "weight" and dtype not in FLOAT_DTYPES:
                raise InputError(f"{folder}: {name} is stored as {dtype}, and has no scales to read it by.")


def _method_of(layout: str) -> str:
    prefix = layout.partition("-")[0]
    return compressed_tensors.METHOD if prefix == "ct" else prefix


def _quantized_stems(checkpoint: Checkpoint) -> list[str]:
    patterns = (_QUANTIZED, _PACKED_STACK, _GGUF_BLOCKS)
    matches = [pattern.fullmatch(name) for name in checkpoint.tensors for pattern in patterns]
    return list(dict.fromkeys(match[1] for match in matches if match))


def _quantization_config(checkpoint: Checkpoint) -> tuple[dict[str, Any], str | None]:
    """The quantization config, and the name of the file that holds it."""
    stated, file = _stated_config(checkpoint)
    return modelopt_config(checkpoint.config, checkpoint.folder, checkpoint.files) or stated, file


def _stated_config(checkpoint: Checkpoint) -> tuple[dict[str, Any], str | None]:
    for section in (checkpoint.config, checkpoint.config.get("text_config")):
        if not isinstance(section, dict):
            continue
        for key in ("quantization_config", "compression_config"):
            config = section.get(key)
            if not config:
                continue
            if not isinstance(config, dict):
                raise InputError(f"{checkpoint.folder / CONFIG}: {key} must be a JSON object.")
            return config, CONFIG
    for file in OLD_CONFIGS:
        if file in checkpoint.files:
            return read_json(checkpoint.folder / file), file
    return {}, None
