"""Reads a model's generation config and stop tokens from its files."""

from typing import Any

from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.jsonfile import read_json
from snugfit.model.tokenizer import Tokenizer

GENERATION_CONFIG = "generation_config.json"
_TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json")


def declared_stop_tokens(meta_model: MetaModel, tokenizer: Tokenizer) -> frozenset[int]:
    """Returns the EOS tokens of all five files and sections that may name some, since they seldom agree."""
    checkpoint = meta_model.checkpoint
    configs = [checkpoint.config, checkpoint.config.get("text_config") or {}, generation_config(meta_model)]
    declared = [config.get("eos_token_id") for config in configs]
    for file in _TOKENIZER_FILES:
        path = checkpoint.folder / file
        if not path.is_file():
            continue
        eos_token = read_json(path).get("eos_token")
        if isinstance(eos_token, dict):
            eos_token = eos_token["content"]
        declared.append(tokenizer.backend.get_added_vocab().get(str(eos_token)))
    declared.append(tokenizer.end_token)
    return _token_set(declared)


def generation_stop_tokens(meta_model: MetaModel) -> frozenset[int]:
    """Returns the tokens that transformers' `generate` stops at."""
    config = generation_config(meta_model)
    if config:
        return _token_set([config.get("eos_token_id")])
    return _token_set([getattr(meta_model.config, "eos_token_id", None)])


def _token_set(declared: list[Any]) -> frozenset[int]:
    """Each value is a token id or a list of them. Anything else is ignored."""
    tokens = []
    for value in declared:
        tokens += value if isinstance(value, list) else [value]
    return frozenset(token for token in tokens if isinstance(token, int) and token >= 0)


def generation_config(meta_model: MetaModel) -> dict[str, Any]:
    path = meta_model.checkpoint.folder / GENERATION_CONFIG
    return read_json(path) if path.is_file() else {}
