"""Takes apart a model that PEFT has put its layers into: the base's tensors under their own names, and the adapter."""

import math
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from snugfit.utils.errors import InputError

_PEFT_PREFIX = "base_model.model."  # of every name in an adapter's file


def active_adapter(model: Any) -> str | None:
    """The adapter that a forward pass adds to the base's weights. There is none if it is merged or disabled."""
    if not hasattr(model, "peft_config"):
        return None
    from peft.tuners.tuners_utils import BaseTunerLayer

    if any(config.is_prompt_learning for config in model.peft_config.values()):
        raise InputError("The model has an adapter that learns a prompt, and a checkpoint's weights cannot hold one.")
    pending = set()
    merged = set()
    for layer in model.modules():
        if not isinstance(layer, BaseTunerLayer):
            continue
        if layer.merged and layer.disable_adapters:
            raise InputError("The model's adapter is both merged and disabled. Call unmerge_adapter() first.")
        merged.update(layer.merged_adapters)
        if not layer.merged and not layer.disable_adapters:
            pending.update(layer.active_adapters)
            _require_stated_scale(layer)
    if pending and merged:
        raise InputError("The model's adapter is merged into only some layers. Call unmerge_adapter() first.")
    if len(pending) > 1:
        raise InputError(
            f"The adapters {', '.join(sorted(pending))} are all active. "
            "Choose one with set_adapter(), or join them with add_weighted_adapter()."
        )
    return pending.pop() if pending else None


def _require_stated_scale(layer: Any) -> None:
    """An adapter's config cannot tell of a scale that was changed on its layers."""
    for adapter, scale in getattr(layer, "scaling", {}).items():
        if adapter not in layer.active_adapters or adapter not in getattr(layer, "use_rslora", {}):
            continue
        rank = layer.r[adapter]
        divisor = math.sqrt(rank) if layer.use_rslora[adapter] else rank
        if not math.isclose(scale, layer.lora_alpha[adapter] / divisor):
            raise InputError("The adapter's scale was changed after it was made. Pass model.merge_and_unload().")


def base_names(model: Any, names: list[str]) -> dict[str, str]:
    """For each of these names of the state dict that is not an adapter's, the name that it had before PEFT."""
    if not any(type(module).__module__.startswith("peft.") for module in model.modules()):
        return {name: name for name in names}
    wrapped = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if inner := _wrapped_module(module):
            wrapped[f"{path}."] = f"{path}.{inner}."

    result = {}
    innermost_first = sorted(wrapped, key=len, reverse=True)
    for name in names:
        base_name = name
        for outer in innermost_first:
            if not name.startswith(outer):
                continue
            if not name.startswith(wrapped[outer]):
                break
            if base_name.startswith(wrapped[outer]):
                base_name = outer + base_name.removeprefix(wrapped[outer])
        else:
            result[name] = base_name
    return result


def _wrapped_module(module: nn.Module) -> str | None:
    """The path from one of PEFT's wrappers to the module that stands for the base's."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

    if isinstance(module, BaseTunerLayer):
        return "base_layer"
    if isinstance(module, TrainableTokensWrapper):
        return "token_adapter"
    if not isinstance(module, ModulesToSaveWrapper):
        return None
    copies = [name for name in module.active_adapters if name in module.modules_to_save]
    if copies and not module.disable_adapters:
        return f"modules_to_save.{copies[0]}"
    return "original_module"


def save_adapter_config(model: Any, adapter: str, folder: Path) -> None:
    model.peft_config[adapter].save_pretrained(str(folder))


def adapter_tensors(model: Any, adapter: str) -> dict[str, Tensor]:
    """As PEFT would save them. The base is written with its embeddings, so the adapter need not bring them."""
    from peft import get_peft_model_state_dict

    tensors = get_peft_model_state_dict(model, adapter_name=adapter, save_embedding_layers=False)
    return {_PEFT_PREFIX + name.removeprefix(_PEFT_PREFIX): tensor for name, tensor in tensors.items()}
