"""Tied embeddings. As in transformers, the stored tensors decide whether the output layer is the embedding."""

import re
from collections.abc import Mapping
from typing import Any

from snugfit.checkpoint.header import StoredTensor

_TIE = "tie_word_embeddings"
_HEAD = re.compile(r"(language_model\.)?lm_head\.(?!bias).*")
# No digit may come before the name: a multi-token prediction layer, which is numbered, holds a copy of the embedding.
_EMBEDDING = re.compile(r"(\D*\.)?embed_tokens\.(?!bias).*")
_FINAL_NORM = re.compile(r"(\D*\.)norm\.weight")
_IN_BLOCK = re.compile(r"\.\d+\.")


def stated_tie(config: Mapping[str, Any]) -> bool | None:
    """The config's tie_word_embeddings, or None if it leaves that to the architecture's default."""
    text_config = config.get("text_config")
    if _TIE not in config and isinstance(text_config, dict):
        return text_config.get(_TIE)
    return config.get(_TIE)


def untied(config: dict[str, Any]) -> dict[str, Any]:
    result = config | {_TIE: False}
    if isinstance(config.get("text_config"), dict):
        result["text_config"] = untied(config["text_config"])
    return result


def stores_two_matrices(tensors: Mapping[str, StoredTensor], compares_values: bool) -> bool:
    """Whether the output layer is stored, and is no copy of the embedding."""
    head = [tensors[name] for name in tensors if _HEAD.fullmatch(name)]
    embedding = [tensors[name] for name in tensors if _EMBEDDING.fullmatch(name)]
    if not head or not embedding:
        return False
    if [(t.dtype, t.shape) for t in head] != [(t.dtype, t.shape) for t in embedding]:
        return True
    return compares_values and not all(map(_have_same_bytes, head, embedding))


def with_embedding(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Renames a tied matrix that is stored only as the output layer, since engines look for the embedding.

    safetensors keeps just one name of a shared tensor. If nothing is renamed, the result is `tensors` itself.
    """
    head = [name for name in tensors if _HEAD.fullmatch(name)]
    if len(head) != 1 or any(_EMBEDDING.fullmatch(name) for name in tensors):
        return tensors
    # The embedding has the same prefix as the final norm.
    prefixes = [match[1] for match in map(_FINAL_NORM.fullmatch, tensors) if match]
    other_shapes = [tensor.shape for name, tensor in tensors.items() if name not in head and not _IN_BLOCK.search(name)]
    if len(prefixes) != 1 or tensors[head[0]].shape in other_shapes:  # the embedding may have another name
        return tensors
    renamed = dict(tensors)
    renamed[f"{prefixes[0]}embed_tokens.weight"] = renamed.pop(head[0])
    return renamed


def _have_same_bytes(a: StoredTensor, b: StoredTensor) -> bool:
    return all(bytes(ours) == bytes(theirs) for ours, theirs in zip(a.pieces(), b.pieces(), strict=True))
