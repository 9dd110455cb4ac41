"""What a model's own files say about generating from it."""

from typing import Any

from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.jsonfile import read_json
from snugfit.model.tokenizer import Tokenizer

GENERATION_CONFIG = "generation_config.json"
_TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json")


def declared_stop_tokens(meta_model: MetaModel, tokenizer: Tokenizer) -> frozenset[int]:
    """Models name them in any of five places, and seldom the same in all."""
    config, folder = meta_model.checkpoint.config, meta_model.checkpoint.folder
    declared = [
        source.get("eos_token_id")
        for source in (config, config.get("text_config") or {}, generation_config(meta_model))
    ]
    for path in (path for name in _TOKENIZER_FILES if (path := folder / name).is_file()):
        name = named["content"] if isinstance(named := read_json(path).get("eos_token"), dict) else named
        declared.append(tokenizer.backend.get_added_vocab().get(str(name)))
    return _token_set([*declared, tokenizer.end_token])


def generation_stop_tokens(meta_model: MetaModel) -> frozenset[int]:
    """Those that transformers' `generate` stops at."""
    if config := generation_config(meta_model):
        return _token_set([config.get("eos_token_id")])
    return _token_set([getattr(meta_model.config, "eos_token_id", None)])


def _token_set(declared: list[Any]) -> frozenset[int]:
    tokens = (token for value in declared for token in (value if isinstance(value, list) else [value]))
    return frozenset(token for token in tokens if isinstance(token, int) and token >= 0)


def generation_config(meta_model: MetaModel) -> dict[str, Any]:
    path = meta_model.checkpoint.folder / GENERATION_CONFIG
    return read_json(path) if path.is_file() else {}
