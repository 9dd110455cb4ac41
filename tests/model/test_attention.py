"""Config keys that reach attention as keywords."""

import pytest

import snugfit
from tests.helpers.tiny import edit_json


def test_harmless_config_values_that_transformers_hands_on_are_accepted(source):
    edit_json(
        source / "config.json",
        is_causal=True,
        attention_dropout=0.1,
        vision_feature_layer=-2,
        vision_feature_select_strategy="default",
        vision_aspect_ratio="anyres_max_9",
    )
    assert snugfit.verify(source, against=source, progress=False).passed


def test_a_config_that_is_not_causal_is_not_compressed_as_if_it_were(source, out):
    edit_json(source / "config.json", is_causal=False)
    with pytest.raises(snugfit.InputError, match="is_causal"):
        snugfit.compress(source, out, algorithm="rtn", progress=False)


def test_the_engine_refuses_a_model_that_is_not_causal(source):
    edit_json(source / "config.json", is_causal=False)
    with pytest.raises(snugfit.InputError, match="is_causal"):
        snugfit.load(source)
