"""What a model's own files say about generating from it."""

from typing import Any

from snugfit.checkpoint.jsonfile import read_json
from snugfit.engine.sampler import Sampling
from snugfit.errors import InputError
from snugfit.model.skeleton import Skeleton

_FILE = "generation_config.json"


def default_sampling(skeleton: Skeleton) -> Sampling:
    config = _generation_config(skeleton)
    filters = {key: config[key] for key in ("top_p", "top_k", "repetition_penalty") if config.get(key) is not None}
    temperature = config.get("temperature", 1.0) if config.get("do_sample") else 0.0
    try:
        return Sampling(1.0 if temperature is None else temperature, **filters)
    except (InputError, TypeError) as error:
        raise InputError(f"{skeleton.checkpoint.folder / _FILE} has a bad sampling value: {error}") from None


def declared_stop_tokens(skeleton: Skeleton) -> set[int]:
    declared = [source.get("eos_token_id") for source in (skeleton.checkpoint.config, _generation_config(skeleton))]
    tokens = (token for value in declared for token in (value if isinstance(value, list) else [value]))
    return {token for token in tokens if isinstance(token, int)}


def _generation_config(skeleton: Skeleton) -> dict[str, Any]:
    path = skeleton.checkpoint.folder / _FILE
    return read_json(path) if path.is_file() else {}
