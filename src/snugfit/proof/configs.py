"""A checkpoint's config, generation config and image settings beside its source's."""

import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from snugfit.checkpoint.localpaths import without_local_paths
from snugfit.checkpoint.reader import CONFIG
from snugfit.engine.defaults import GENERATION_CONFIG, generation_config
from snugfit.model.skeleton import Skeleton
from snugfit.placement.shape import image_settings
from snugfit.proof.findings import Findings

# These change no answer, or are judged with the tensors or the tokenizer.
_IGNORED = re.compile(
    r"_.*|.*_version|.*dropout.*|output_.*|(bos|eos|pad)_token_id|(torch_)?dtype|(quantization|compression)_config"
    r"|auto_map|use_cache|cache_implementation|tie_word_embeddings|initializer_(range|factor)|pretraining_tp"
    r"|gradient_checkpointing|router_aux_loss_coef|id2label|label2id|(image_)?processor_(class|type)"
)


def compare_configs(model: Skeleton, source: Skeleton, findings: Findings) -> None:
    """The configs are compared as transformers resolves them, so an older spelling is no difference."""
    findings.problems += _differences(CONFIG, _resolved(model), _resolved(source))
    _compare_generation(
        _published(generation_config(model), model), _published(generation_config(source), source), findings
    )
    if source_settings := source.family.has_tower and image_settings(source.checkpoint.folder):
        if settings := image_settings(model.checkpoint.folder):
            findings.problems += _differences(
                "The image processor's config", _published(settings, model), _published(source_settings, source)
            )
        else:
            findings.problems.append("The image processor's config is missing, and the source has one.")


def _resolved(skeleton: Skeleton) -> dict[str, Any]:
    return _published(skeleton.model.config.to_dict(), skeleton)


def _published(config: dict[str, Any], skeleton: Skeleton) -> dict[str, Any]:
    return without_local_paths(config, skeleton.checkpoint.folder)


def _compare_generation(config: dict[str, Any], source_config: dict[str, Any], findings: Findings) -> None:
    """Other quantizers drop the source's sampling defaults, or turn on do_sample. That spoils no model."""
    for key in sorted(config | source_config):
        value = config.get(key)
        source_value = source_config.get(key)
        if value == source_value or _IGNORED.fullmatch(key):
            continue
        difference = _difference(GENERATION_CONFIG, key, value, source_value)
        if value is None or key in ("do_sample", "max_length"):
            findings.warnings.append(difference)
        else:
            findings.problems.append(difference)


def _differences(file: str, ours: Mapping[str, Any], theirs: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """A key that a config's class defines is in both. One that only a tool has added is not."""
    for key in sorted(ours.keys() & theirs.keys()):
        if _IGNORED.fullmatch(key) or ours[key] == theirs[key]:
            continue
        if key.endswith("_config") and isinstance(ours[key], dict) and isinstance(theirs[key], dict):
            yield from _differences(file, ours[key], theirs[key], f"{prefix}{key}.")
        else:
            yield _difference(file, prefix + key, ours[key], theirs[key])


def _difference(file: str, key: str, value: Any, source_value: Any) -> str:
    if isinstance(value, dict) and isinstance(source_value, dict):
        inner = next((name for name in value | source_value if value.get(name) != source_value.get(name)), None)
        if inner is not None:
            return _difference(file, f"{key}.{inner}", value.get(inner), source_value.get(inner))
    return f"{file}: {key} is {reprlib.repr(value)}, and in the source {reprlib.repr(source_value)}."
