"""Architectures that snugfit has no table for: transformers' own, and those that bring their code."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import snugfit
from tests.helpers.foreign import weights_of
from tests.helpers.tiny import QUICK, VOCABULARY, make_model, random_ids, relative_error, save_tokenizer, stock_logits

CODE = """
import pathlib
import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

pathlib.Path(MARK).touch()


class OddConfig(PretrainedConfig):
    model_type = "odd"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln = nn.LayerNorm(128)
        self.mix = nn.Linear(128, 384)
        self.out = nn.Linear(128, 128)
        self.unused = nn.Linear(128, 128)
        self.widen = nn.Linear(128, 256)
        self.narrow = nn.Linear(256, 128)
        self.register_buffer("slope", torch.linspace(0.5, 1.5, 128), persistent=False)

    def forward(self, x, gain):
        q, k, v = self.mix(self.ln(x)).chunk(3, -1)
        x = x + self.out(nn.functional.scaled_dot_product_attention(q, k, v * self.slope, is_causal=True))
        if x.abs().max() > 1e6:  # a branch on a value, which tracing cannot follow
            return (self.unused(x),)
        return (x + gain * self.narrow(self.widen(self.ln(x)).relu()),)


class Odd(PreTrainedModel):
    config_class = OddConfig

    def __init__(self, config):
        super().__init__(config)
        self.words = nn.Embedding(config.vocab_size, 128)
        self.h = nn.ModuleList([Block(), Block()])
        self.predict = nn.Linear(128, config.vocab_size)

    def forward(self, input_ids, **_):
        x = self.words(input_ids)
        for index, block in enumerate(self.h):
            x = block(x, index + 1)[0]
        return CausalLMOutput(logits=self.predict(x))
"""


@pytest.fixture
def odd(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = tmp_path / "odd"
    classes = {"__name__": __name__, "MARK": tmp_path / "built"}
    exec(CODE, classes)
    torch.manual_seed(0)
    model = classes["Odd"](classes["OddConfig"](vocab_size=VOCABULARY))
    folder.mkdir()
    save_file(model.state_dict(), folder / "model.safetensors")
    save_tokenizer(folder)
    (folder / "modeling_odd.py").write_text(CODE.replace("MARK", repr(str(tmp_path / "ran"))))
    auto_map = {"AutoConfig": "modeling_odd.OddConfig", "AutoModelForCausalLM": "modeling_odd.Odd"}
    config = {"model_type": "odd", "vocab_size": VOCABULARY, "auto_map": auto_map}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, model


@pytest.mark.slow
@torch.no_grad()
def test_custom_code_runs_only_with_the_flag_and_is_calibrated_without_tracing(odd, out, data, tmp_path, cli):
    source, model = odd
    ids = random_ids(60)
    for command in (["compress", source, out], ["verify", source], ["convert", source, out, "--format", "bf16"]):
        refused = cli(*command)
        assert refused.status == 2 and "--trust-remote-code" in refused.err and not (tmp_path / "ran").exists()
    assert "Pass --data" in cli("compress", source, out, "--trust-remote-code").err

    report = snugfit.compress(source, out, data=data, trust_remote_code=True, **QUICK)
    assert report.passed and report.schemes == {"int4, groups of 128": 10} and (out / "modeling_odd.py").exists()
    assert list(report.fallbacks) == ["h.0.unused", "h.1.unused"]
    assert report.kl < snugfit.compress(source, tmp_path / "rtn", data=data, algorithm="rtn", trust_remote_code=True).kl
    expected = model(ids).logits
    model.load_state_dict(weights_of(out, trust_remote_code=True))
    assert 0 < relative_error(model(ids).logits, expected) < 0.1
    assert "`compress`, `verify` and `convert` run that" in cli("run", out, "Hi").err


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_neox", "olmo2", "cohere"])
def test_transformers_other_architectures_are_compressed_and_verified(tmp_path, out, data, family):
    source = make_model(tmp_path / "source", family)
    report = snugfit.compress(source, out, data=data, **QUICK)
    assert report.passed and report.fallbacks == {}
    assert report.kl < snugfit.compress(source, tmp_path / "rtn", data=data, algorithm="rtn", **QUICK).kl
    text = tmp_path / "text.txt"
    text.write_text("Verification reads this text as stock transformers does.")
    tokens = transformers.AutoTokenizer.from_pretrained(source)(text.read_text(), return_tensors="pt").input_ids
    loss = torch.nn.functional.cross_entropy(stock_logits(out, tokens)[0, :-1], tokens[0, 1:])
    assert snugfit.verify(out, data=text, progress=False).perplexity == pytest.approx(loss.exp().item(), rel=1e-4)
