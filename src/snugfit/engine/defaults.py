"""The sampling parameters that a model's generation_config.json asks for."""

from snugfit.architectures.meta_model import Skeleton
from snugfit.engine.sampler import Sampling
from snugfit.model.generation_config import GENERATION_CONFIG, generation_config
from snugfit.utils.errors import InputError

_FILTERS = ("top_p", "top_k", "min_p", "repetition_penalty")


def default_sampling(skeleton: Skeleton, always_samples: bool = False) -> Sampling:
    config = generation_config(skeleton)
    filters = {key: config[key] for key in _FILTERS if config.get(key) is not None}
    temperature = config.get("temperature", 1.0) if config.get("do_sample") or always_samples else 0.0
    try:
        return Sampling(1.0 if temperature is None else temperature, **filters)
    except (InputError, TypeError) as error:
        raise InputError(
            f"{skeleton.checkpoint.folder / GENERATION_CONFIG} has a bad sampling value: {error}"
        ) from None
