"""Checkpoints from the formats' own writers, with the logits that those writers' code gives."""

import json
import shlex

import pytest

import snugfit
from tests.helpers.foreign import assert_same_weights, weights_of
from tests.helpers.tiny import relative_error, stock


@pytest.mark.slow
def test_it_gives_its_expected_logits_and_passes(case):
    def error_in(dtype):
        logits = snugfit.load(case["folder"], dtype=dtype).logits(**case["inputs"])
        return relative_error(logits[0], case["logits"])

    limit = 0.005
    if case["rel_l2_vs_original"]:
        limit = min(limit, case["rel_l2_vs_original"] / 3)
    assert error_in("float32") < limit
    assert error_in("auto") < 0.03
    assert snugfit.verify(case["folder"], against=case["original"], progress=False).problems == []


@pytest.mark.slow
def test_inspect_counts_it_and_each_command_that_it_offers_works(case, cli, tmp_path):
    found = snugfit.inspect(case["folder"])
    assert (found.problems, found.parameters) == ([], snugfit.inspect(case["original"]).parameters)
    for engine, verdict in found.engines.items():
        if not verdict["fix"]:
            continue
        out = tmp_path / engine
        arguments = [out if word == "OUT" else word for word in shlex.split(verdict["fix"])[1:]]
        result = cli(*arguments, "--json")
        assert result.status == 0, result.err
        if engine == "llama.cpp":
            continue
        assert snugfit.inspect(out).engines[engine]["ok"]
        logits = snugfit.load(out, dtype="float32").logits(**case["inputs"])
        if json.loads(result.out)["lossless"]:
            # Formats differ in whether a single cache scale has a dimension.
            before = {name: weight.squeeze() for name, weight in weights_of(case["folder"]).items() if weight.any()}
            assert_same_weights({name: weight.squeeze() for name, weight in weights_of(out).items()}, before)
        assert relative_error(logits[0], case["logits"]) < 0.25
        converted = snugfit.inspect(out)
        if engine == "transformers" and converted.format == "compressed-tensors":
            limit = 0.1 if "activation" in str(converted.schemes) else 0.005  # it rounds them, and snugfit does not
            assert relative_error(logits, stock(out)(**case["inputs"]).logits) < limit
