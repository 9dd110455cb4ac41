"""From the options as users give them to the configs that modules take."""

import json
from dataclasses import asdict

import pytest

from snugfit import InputError
from snugfit.config.engine_config import EngineConfig
from snugfit.config.settings import Settings


def test_no_options_give_the_default_config():
    assert Settings().resolve() == EngineConfig()


def test_options_are_resolved_to_numbers_and_dtypes():
    settings = Settings(gpu_memory="1,512MiB", max_model_len="8K", max_num_seqs=600, dtype="half", draft_model="small")
    config = settings.resolve()
    assert config.device.gpu_memory == (2**30, 2**29)
    assert config.cache.max_model_len == 8192
    assert config.cache.num_seqs == 600
    assert config.scheduler.max_batched_tokens == 600
    assert config.scheduler.num_draft_tokens == 3
    assert config.model.dtype == "F16"


def test_a_worker_gets_the_same_config_through_json(tmp_path):
    settings = Settings(gpu_memory=[1, 2], disk=True, disk_cache_dir=tmp_path, tensor_parallel_size=2, speculate=2)
    config = settings.resolve()
    message = json.dumps(asdict(config), default=str)
    assert EngineConfig.from_dict(json.loads(message)) == config


@pytest.mark.parametrize(
    "options",
    [{"speculate": 0, "draft_model": "small"}, {"speculate": 16}, {"max_num_seqs": 0}, {"max_model_len": "0"}],
)
def test_a_bad_option_is_refused_by_its_flag(options):
    flag = "--" + next(iter(options)).replace("_", "-")
    with pytest.raises(InputError, match=flag):
        Settings(**options).resolve()
