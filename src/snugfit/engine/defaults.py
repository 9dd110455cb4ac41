"""The sampling parameters that a model's generation_config.json asks for."""

from snugfit.architectures.meta_model import MetaModel
from snugfit.engine.sampling_params import SamplingParams
from snugfit.model.generation_config import GENERATION_CONFIG, generation_config
from snugfit.utils.errors import InputError

_SAMPLING_KEYS = ("top_p", "top_k", "min_p", "repetition_penalty")


def default_sampling(meta_model: MetaModel, always_samples: bool = False) -> SamplingParams:
    """Decoding is greedy unless the file has `do_sample`, or `always_samples` is set."""
    config = generation_config(meta_model)
    options = {key: config[key] for key in _SAMPLING_KEYS if config.get(key) is not None}
    if not (config.get("do_sample") or always_samples):
        temperature = 0.0
    elif config.get("temperature") is None:
        temperature = 1.0
    else:
        temperature = config["temperature"]
    try:
        return SamplingParams(temperature, **options)
    except (InputError, TypeError) as error:
        path = meta_model.checkpoint.folder / GENERATION_CONFIG
        raise InputError(f"{path} has a bad sampling value: {error}") from None
