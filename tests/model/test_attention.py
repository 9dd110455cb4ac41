"""The attention function refuses whatever it would otherwise leave out of the result."""

import pytest
import torch
from torch import nn

import snugfit
from snugfit.model.attention import WholeSequences
from tests.helpers.tiny import edit_json

TOKENS = 3
HEADS = 2


def attend(mask=None, **kwargs):
    query, key, value = torch.randn(3, 1, HEADS, TOKENS, 16, generator=torch.Generator().manual_seed(0))
    return WholeSequences([TOKENS]).forward(nn.Module(), query, key, value, mask, scaling=0.25, **kwargs)


@pytest.mark.parametrize(
    "kwargs",
    [
        {"position_ids": torch.arange(TOKENS)[None], "use_cache": True, "return_dict": True},
        {"dropout": 0.0, "is_causal": True},
        {"output_attentions": False, "output_hidden_states": True, "output_router_logits": True},
        {"s_aux": None, "is_causal": None},
    ],
)
def test_bookkeeping_keywords_change_nothing(kwargs):
    assert torch.equal(attend(**kwargs), attend())


@pytest.mark.parametrize(
    ("name", "value"),
    [("s_aux", torch.zeros(HEADS)), ("indices", torch.zeros(1)), ("dropout", 0.1), ("is_causal", False)],
)
def test_a_keyword_that_would_change_the_result_is_named(name, value):
    with pytest.raises(snugfit.InputError, match=name):
        attend(**{name: value})


def test_a_mask_is_named():
    with pytest.raises(snugfit.InputError, match="attention mask"):
        attend(mask=torch.zeros(1, 1, TOKENS, TOKENS))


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
