"""The sampling parameters that a model's generation_config.json asks for."""

from snugfit.architectures.meta_model import MetaModel
from snugfit.engine.sampler import SamplingParams
from snugfit.model.generation_config import GENERATION_CONFIG, generation_config
from snugfit.utils.errors import InputError

_FILTERS = ("top_p", "top_k", "min_p", "repetition_penalty")


def default_sampling(meta_model: MetaModel, always_samples: bool = False) -> SamplingParams:
    config = generation_config(meta_model)
    filters = {key: config[key] for key in _FILTERS if config.get(key) is not None}
    temperature = config.get("temperature", 1.0) if config.get("do_sample") or always_samples else 0.0
    try:
        return SamplingParams(1.0 if temperature is None else temperature, **filters)
    except (InputError, TypeError) as error:
        raise InputError(
            f"{meta_model.checkpoint.folder / GENERATION_CONFIG} has a bad sampling value: {error}"
        ) from None
