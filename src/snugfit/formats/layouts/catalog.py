"""Every stored tensor, gathered under the name that it would have in an unquantized checkpoint."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from snugfit.checkpoint.header import FLOAT_DTYPES, TORCH_NAMES
from snugfit.checkpoint.jsonfile import read_json
from snugfit.checkpoint.reader import CONFIG, Checkpoint
from snugfit.checkpoint.ties import stated_tie
from snugfit.formats.layouts import awq, bitsandbytes, compressed_tensors, fp8, gptq
from snugfit.formats.layouts.entry import Entry, Layer
from snugfit.formats.layouts.names import aliases, is_router, is_vision
from snugfit.utils.errors import InputError

Describe = Callable[[Layer, dict[str, Any]], Entry]

OLD_CONFIGS = ("quantize_config.json", "quant_config.json")
METHODS = ("gptq", "awq", "bitsandbytes", "compressed-tensors", "fp8")
_ALIASES = {"sparseml": "compressed-tensors", "compressed_tensors": "compressed-tensors", "fbgemm_fp8": "fp8"}
_FLOAT_NAMES = {"BF16": "bf16", "F16": "fp16", "F32": "fp32"}
_NOT_PARAMETERS = ("_scale", "_zero_point", "inv_freq", "position_ids")
# A tensor with one of these endings shows that its layer is quantized.
_MARK = re.compile(r"(.+)\.(qweight|SCB|weight\.absmax|weight_packed|weight_scale|weight_scale_inv|bitmask)")


class Catalog:
    """Stored tensors decide what is quantized. A config's lists of layers to skip are often stale."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.config, self.config_file = _quantization_config(checkpoint)
        self.method = self._stated_method()
        stems = dict.fromkeys(match[1] for name in checkpoint.tensors if (match := _MARK.fullmatch(name)))
        self.quantized = [self._describe(Layer(checkpoint, stem)) for stem in stems]
        if (
            self.method
            and checkpoint.tensors
            and not self.quantized
            and (self.method != compressed_tensors.METHOD or self.config.get("config_groups"))
        ):
            raise InputError(f"{checkpoint.folder}: the config says {self.method}, but no tensor is quantized.")
        claimed = {name for entry in self.quantized for name in entry.tensors}
        self.entries = {
            name: Entry(name, tensor.shape, (name,))
            for name, tensor in checkpoint.tensors.items()
            if name not in claimed
        }
        self._check_nothing_is_left_over()
        self.entries |= {entry.name: entry for entry in self.quantized}

    @property
    def format(self) -> str:
        """The quantization method, or the dtype of most bytes."""
        if self.quantized:
            return self.method or _method_of(self.quantized[0].layout)
        largest = max(self.checkpoint.tensors.values(), key=lambda tensor: tensor.nbytes)
        return _FLOAT_NAMES.get(largest.dtype, largest.dtype.lower())

    @cached_property
    def model_dtype(self) -> str:
        """The dtype that engines will run the model in."""
        config = self.checkpoint.config
        stated = [
            holder.get(key) for holder in (config, config.get("text_config") or {}) for key in ("dtype", "torch_dtype")
        ]
        stored = {tensor.dtype for tensor in self.checkpoint.tensors.values()}
        return next((d for name in stated for d in FLOAT_DTYPES if TORCH_NAMES[d] == name), None) or next(
            (dtype for dtype in FLOAT_DTYPES if dtype in stored), "F32" if stored else "BF16"
        )

    @property
    def parameters(self) -> list[Entry]:
        tied = self.checkpoint.config.get("tie_word_embeddings")
        return [
            entry
            for name, entry in self.entries.items()
            if not name.endswith(_NOT_PARAMETERS + ("lm_head.weight",) * bool(tied)) and not self.is_padding_bias(entry)
        ]

    def is_padding_bias(self, entry: Entry) -> bool:
        """auto-gptq gives a bias of zeros to layers that have none."""
        layer = self.entries.get(entry.name.removesuffix("bias") + "weight")
        if not (entry.name.endswith(".bias") and layer and layer.layout.startswith("gptq")) or is_vision(entry.name):
            return False
        config = self.checkpoint.config.get("text_config") or self.checkpoint.config
        expected = config.get("attention_bias" if "attn" in entry.name else "mlp_bias") or (
            str(config.get("model_type")).startswith("qwen2") and layer.stem.endswith(("q_proj", "k_proj", "v_proj"))
        )
        return not expected and not any(self.checkpoint.peek(entry.name, 2**20) or b"")

    @property
    def problems(self) -> list[str]:
        """Faults that snugfit reads around, and other engines may not."""
        label = gptq.label(self.config)
        wrong = [
            e for e in self.quantized if e.layout.startswith("gptq") and (e.layout == gptq.V2) != (label == "gptq_v2")
        ]
        if not wrong or not self.config:
            return []
        return [
            f"The config says {label} and symmetric, but the zero points of {wrong[0].stem} follow the other "
            "convention. An engine that trusts the label shifts every weight by one step."
        ]

    @property
    def warnings(self) -> list[str]:
        warnings = []
        if stale := self._skipping[0]:
            warnings.append(f"The config skips layers that do not exist: {', '.join(stale[:5])}.")
        if stated_tie(self.checkpoint.stored_config) and not stated_tie(self.checkpoint.config):
            warnings.append(
                "The config sets tie_word_embeddings, but the stored output layer differs from the embedding. "
                "snugfit and transformers use it, and other engines may not. `snugfit convert` corrects the config."
            )
        return warnings

    @property
    def unlisted_floats(self) -> list[str]:
        """Float layers that a compressed-tensors config claims, which engines then fail to fill."""
        groups = (self.config.get("config_groups") or {}).values()
        return self._skipping[1] if any("Linear" in group.get("targets", []) for group in groups) else []

    @cached_property
    def _skipping(self) -> tuple[list[str], list[str]]:
        """Patterns that match no layer, and float linear layers that no pattern matches."""
        patterns = [str(pattern) for pattern in self.config.get("ignore") or [] if "lm_head" not in str(pattern)]
        model_type = str(self.checkpoint.config.get("model_type"))
        floats = [e for e in self.entries.values() if not e.scheme and len(e.shape) == 2 and "embed" not in e.name]
        exact, used, unlisted = set(patterns), set(), []
        expressions = [pattern for pattern in patterns if pattern.startswith("re:")]
        for entry in floats:
            names = aliases(entry.stem, model_type)
            hits = exact & names | {
                p for p in expressions if any(compressed_tensors.matches(p, name) for name in names)
            }
            used |= hits
            if not hits and not is_router(entry.name) and "lm_head" not in entry.name:
                unlisted.append(entry.stem)
        return [pattern for pattern in patterns if pattern not in used], unlisted

    def _stated_method(self) -> str | None:
        stated = str(self.config.get("quant_method") or "").lower()
        if not stated and (self.config.get("load_in_4bit") or self.config.get("load_in_8bit")):
            stated = "bitsandbytes"
        if stated == "auto-round":  # it writes one of these two layouts
            stated = "awq" if "awq" in str(self.config.get("packing_format")) else "gptq"
        method = _ALIASES.get(stated, stated)
        if method and method not in METHODS:
            raise InputError(
                f"{self.checkpoint.folder}: weights quantized by {method} cannot be read, only {', '.join(METHODS)}."
            )
        return method or None

    def _describe(self, layer: Layer) -> Entry:
        describe: Describe = compressed_tensors.describe
        if layer.has("qweight"):
            down_inputs = layer.take("qweight").shape[-1:] == layer.take("scales").shape[-1:]
            describe = gptq.describe if down_inputs else awq.describe
        elif layer.has("SCB"):
            describe = bitsandbytes.describe_8bit
        elif layer.has("weight.absmax"):
            describe = bitsandbytes.describe_4bit
        elif self.method != compressed_tensors.METHOD and layer.has("weight"):
            describe = fp8.describe
        try:
            entry = describe(layer, self.config)
        except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError, re.error) as error:
            if isinstance(error, InputError):
                raise
            raise InputError(f"{self.checkpoint.folder}: the quantization config is malformed ({error!r}).") from error
        if self.method and _method_of(entry.layout) != self.method:
            raise layer.error(f"the config says {self.method}, but the tensors are {_method_of(entry.layout)}")
        return entry

    def _check_nothing_is_left_over(self) -> None:
        """A scale that is never read would give wrong weights with no sign of it."""
        stems = {entry.stem for entry in self.quantized}
        for name in self.entries:
            stem, _, part = name.replace(".weight.", ".weight_").rpartition(".")
            if stem in stems and part not in ("bias", "output_scale", "output_zero_point", "input_scale_ub"):
                raise InputError(f"{self.checkpoint.folder}: {name} is no part of any layout that snugfit knows.")
            if part == "weight" and (dtype := self.checkpoint.tensors[name].dtype) not in FLOAT_DTYPES:
                raise InputError(
                    f"{self.checkpoint.folder}: {name} is stored as {dtype}, and has no scales to read it by."
                )


def _method_of(layout: str) -> str:
    family = layout.partition("-")[0]
    return compressed_tensors.METHOD if family == "ct" else family


def _quantization_config(checkpoint: Checkpoint) -> tuple[dict[str, Any], str | None]:
    for holder in (checkpoint.config, checkpoint.config.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            if isinstance(holder, dict) and (config := holder.get(key)):
                if not isinstance(config, dict):
                    raise InputError(f"{checkpoint.folder / CONFIG}: {key} must be a JSON object.")
                return config, CONFIG
    for file in OLD_CONFIGS:
        if file in checkpoint.files:
            return read_json(checkpoint.folder / file), file
    return {}, None
