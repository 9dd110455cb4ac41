"""adapter_config.json. An option that might change the result, and is not applied, is refused."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugfit.checkpoint.adapters.patterns import Patterns
from snugfit.checkpoint.jsonfile import read_json
from snugfit.utils.errors import InputError

ADAPTER_CONFIG = "adapter_config.json"

_READ = {
    "alpha_pattern", "base_model_name_or_path", "init_lora_weights", "lora_alpha", "modules_to_save", "peft_type", "r",
    "rank_pattern", "revision", "target_parameters", "task_type", "trainable_token_indices", "use_dora", "use_rslora",
}  # fmt: skip
# The stored tensors show what these did.
_SHOWN_BY_TENSORS = {
    "bias", "ensure_weight_tying", "exclude_modules", "fan_in_fan_out", "layers_pattern", "layers_to_transform",
    "lora_bias", "modules_to_tie", "target_modules", "target_modules_to_tie",
}  # fmt: skip
_WITHOUT_EFFECT = {
    "astra_config", "auto_mapping", "corda_config", "eva_config", "inference_mode", "loftq_config", "lora_dropout",
    "lora_ga_config", "megatron_core", "merge_weights", "peft_version", "qalora_group_size", "runtime_config",
}  # fmt: skip
# The other initializations also change the base's weights, and PEFT does that again each time that it loads them.
_PLAIN_INITIALIZATIONS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_OTHER_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")


@dataclass(frozen=True)
class AdapterConfig:
    path: Path
    base_model: str
    base_revision: str | None
    rank: float
    alpha: float
    rank_patterns: Patterns
    alpha_patterns: Patterns
    use_rslora: bool
    use_dora: bool
    modules_to_save: list[str]
    target_parameters: list[str]
    trainable_tokens: dict[str, list[int]]  # by the end of a module's name. The empty one is the embedding.

    @classmethod
    def read(cls, path: Path) -> "AdapterConfig":
        values = {key: value for key, value in read_json(path).items() if value is not None}
        _refuse_unsupported(values, path)
        options = _Options(values, path)
        return cls(
            path=path,
            base_model=options.get("base_model_name_or_path", str, ""),
            base_revision=options.get("revision", str, None),
            rank=options.number("r", values.get("r", 8)),
            alpha=options.number("lora_alpha", values.get("lora_alpha", 8)),
            rank_patterns=options.patterns("rank_pattern"),
            alpha_patterns=options.patterns("alpha_pattern"),
            use_rslora=options.get("use_rslora", bool, False),
            use_dora=options.get("use_dora", bool, False),
            modules_to_save=options.list_of("modules_to_save", str, values.get("modules_to_save", [])),
            target_parameters=options.list_of("target_parameters", str, values.get("target_parameters", [])),
            trainable_tokens=options.trainable_tokens(),
        )

    def scale(self, module: str, rank: int) -> float:
        """What multiplies the low-rank product of a module whose tensors have this rank."""
        stated_rank = self.rank_patterns.get(module, self.rank)
        if rank != stated_rank:
            raise InputError(f"{self.path} gives {module} the rank {stated_rank:g}, and its tensors have {rank}.")
        alpha = self.alpha_patterns.get(module, self.alpha)
        return alpha / math.sqrt(rank) if self.use_rslora else alpha / rank


def _refuse_unsupported(values: dict[str, Any], path: Path) -> None:
    peft_type = values.get("peft_type")
    if peft_type != "LORA":
        raise InputError(f"{path}: peft_type is {peft_type!r:.100}, and only LORA is supported.")
    if values.get("task_type") in _OTHER_TASKS:
        raise InputError(f"{path}: task_type is {values['task_type']}, and snugfit runs only models that generate.")
    initialization = values.get("init_lora_weights")
    if str(initialization).lower() not in _PLAIN_INITIALIZATIONS:
        raise InputError(
            f"{path}: init_lora_weights is {initialization!r:.100}, which may have changed the base's weights too. "
            "Save the adapter with PEFT's path_initial_model_for_weight_conversion, or merge it there. "
            "If the base has those changes already, set init_lora_weights to true."
        )
    for key in sorted(values.keys() - _READ - _SHOWN_BY_TENSORS - _WITHOUT_EFFECT):
        if values[key]:
            raise InputError(f"{path} sets {key!r:.100}, which snugfit does not apply.")


@dataclass(frozen=True)
class _Options:
    """Checks the type of each option as it is read."""

    values: dict[str, Any]
    path: Path

    def get(self, key: str, kind: type, default: Any) -> Any:
        if key in self.values and not isinstance(self.values[key], kind):
            raise self._error(key, self.values[key])
        return self.values.get(key, default)

    def number(self, key: str, value: Any) -> float:
        if type(value) not in (int, float) or not abs(value) < 2**31:
            raise self._error(key, value)
        return value

    def list_of(self, key: str, kind: type, value: Any) -> list[Any]:
        if not isinstance(value, list) or any(type(item) is not kind for item in value):
            raise self._error(key, value)
        return value

    def patterns(self, key: str) -> Patterns:
        numbers = {pattern: self.number(key, value) for pattern, value in self.get(key, dict, {}).items()}
        return Patterns(numbers, source=f"{self.path}: {key}")

    def trainable_tokens(self) -> dict[str, list[int]]:
        key = "trainable_token_indices"
        given = self.values.get(key, {})
        by_module = given if isinstance(given, dict) else {"": given}
        return {module: self.list_of(key, int, tokens) for module, tokens in by_module.items()}

    def _error(self, key: str, value: Any) -> InputError:
        return InputError(f"{self.path}: {key} cannot be {value!r:.100}.")
