"""A loaded model's weights, written one block at a time, under the names that `save_pretrained` would give them.

`save_pretrained` itself edits the config, copies all of an MoE's experts at once, and writes only a PEFT adapter.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.accelerate import load_offloaded_parameter

from snugfit.checkpoint.header import TensorSpec, encode_header
from snugfit.checkpoint.jsonfile import write_json
from snugfit.checkpoint.reader import INDEX
from snugfit.formats.codecs.tensors import DTYPES, bytes_of
from snugfit.model.loaded.peft_layers import base_names
from snugfit.utils.errors import InputError

_BLOCK = re.compile(r".*?\.\d+\.")
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class LoadedWeights:
    """`model` is transformers' own, with or without PEFT's layers in it. Nothing is copied until it is written."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.state = _state_dict(model)
        # The names that tensors have in the state dict, by the names that they have without PEFT.
        self.names = {base_name: name for name, base_name in base_names(model, list(self.state)).items()}
        for name in getattr(model, "_keys_to_ignore_on_save", None) or ():
            self.names.pop(name, None)
        for tied, original in (getattr(model, "all_tied_weights_keys", None) or {}).items():
            if self._are_one_tensor(tied, original):
                del self.names[tied]

    @property
    def nbytes(self) -> int:
        return sum(self.state[name].nbytes for name in self.names.values())

    def write(self, folder: Path) -> None:
        blocks = defaultdict(list)
        for name in self.names:
            match = _BLOCK.match(name)
            blocks[match[0] if match else ""].append(name)
        weight_map: dict[str, str] = {}
        for number, names in enumerate(blocks.values(), 1):
            file = f"model-{number:05}-of-{len(blocks):05}.safetensors"
            weight_map |= dict.fromkeys(self._write_block(names, folder / file), file)
        write_json(folder / INDEX, {"metadata": {"total_size": self.nbytes}, "weight_map": weight_map})

    def _write_block(self, names: list[str], path: Path) -> list[str]:
        block = {name: self._on_cpu(self.names[name]) for name in names}
        as_saved = revert_weight_conversion(self.model, block)
        write_safetensors(path, as_saved)
        return list(as_saved)

    def _on_cpu(self, name: str) -> Tensor:
        tensor = self.state[name]
        if tensor.is_meta:
            try:
                tensor = load_offloaded_parameter(self.model, name)
            except (ValueError, KeyError, TypeError):
                raise InputError(f"The model's {name} is on the meta device, and has no values.") from None
        return tensor.cpu()

    def _are_one_tensor(self, first: str, second: str) -> bool:
        if first not in self.names or second not in self.names:
            return False
        return self.state[self.names[first]].data_ptr() == self.state[self.names[second]].data_ptr()


def write_safetensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    specs = {}
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):  # which keeps each aligned
        if tensor.dtype not in _DTYPE_NAMES:
            raise InputError(f"The model's {name} is in {tensor.dtype}, which snugfit does not read.")
        specs[name] = TensorSpec(_DTYPE_NAMES[tensor.dtype], tuple(tensor.shape))
    with path.open("wb") as file:
        file.write(encode_header(specs))
        for name in specs:
            file.write(bytes_of(tensors[name].detach().cpu().contiguous()))


def _state_dict(model: Any) -> dict[str, Tensor]:
    for name, parameter in model.named_parameters():
        if hasattr(parameter, "device_mesh") or hasattr(parameter, "ds_id"):  # a DTensor, or DeepSpeed's ZeRO-3
            raise InputError(f"The model's {name} is sharded over processes. Save the model, and give its folder.")
    state = None
    if quantizer := getattr(model, "hf_quantizer", None):
        if not quantizer.is_serializable():
            raise InputError("The model is quantized in a way that cannot be saved. Give the name of its original.")
        state, _ = quantizer.get_state_dict_and_metadata(model)
    return state or model.state_dict()
