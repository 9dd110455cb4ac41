"""`LoadedModel`: a transformers or PEFT model in memory, with its tokenizer."""

from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from snugfit.checkpoint.reference import reference
from snugfit.model.loaded.files import check_kinds, original_folder, write_small_files
from snugfit.model.loaded.peft_layers import active_adapter, adapter_tensors, save_adapter_config
from snugfit.model.loaded.weights import LoadedWeights, write_safetensors
from snugfit.utils.errors import InputError


class LoadedModel:
    def __init__(self, model: Any, tokenizer: Any, processor: Any) -> None:
        check_kinds(tokenizer, processor)
        self.tokenizer = tokenizer
        self.processor = processor
        self.outer = _unwrapped(model)  # a PeftModel, or else the same as `base`
        self.base = self.outer.get_base_model() if hasattr(self.outer, "get_base_model") else self.outer
        if not isinstance(self.base, PreTrainedModel):
            raise InputError(
                f"model is a {type(model).__name__}. Give a folder, a Hugging Face name, "
                "or a model that transformers or PEFT has loaded."
            )
        self.adapter = active_adapter(self.outer)

    @property
    def name(self) -> str:
        """Of what it was loaded from: a path, a name on the hub, or else its class."""
        return self.base.name_or_path or type(self.base).__name__

    @cached_property
    def original_folder(self) -> Path | None:
        return original_folder(self.base, has_tokenizer=self.tokenizer is not None or self.processor is not None)

    @cached_property
    def weights(self) -> LoadedWeights:
        return LoadedWeights(self.base)

    def write_small_files(self, folder: Path) -> None:
        write_small_files(self.base, self.tokenizer, self.processor, self.original_folder, folder)

    def write(self, folder: Path) -> Path | str:
        """Fills an empty folder, and returns the name by which the model is opened."""
        base = folder / "base"
        base.mkdir()
        self.write_small_files(base)
        self.weights.write(base)
        if not self.adapter:
            return base
        adapter = folder / "adapter"
        save_adapter_config(self.outer, self.adapter, adapter)
        write_safetensors(adapter / "adapter_model.safetensors", adapter_tensors(self.outer, self.adapter))
        return reference(adapter, base_model=base)


def _unwrapped(model: Any) -> Any:
    """Without the wrappers of `torch.compile` and of data parallelism."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    if hasattr(model, "_orig_mod"):
        return _unwrapped(model._orig_mod)
    return model
