"""Compares snugfit, through its public API, with stock transformers' answers for one tiny model."""

import tempfile
import traceback
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import load_file

import snugfit
from tiny_models import NEW_TOKENS, PROMPTS, TIE, reference_path
from tiny_weights import relative_error

STEPS = ("plan", "prefill", "decode", "batch", "calibration")
EXACT = 1e-3
NEAR = 0.1  # after rounding to 8 bits, on the fast path
CALIBRATION_TEXT = " ".join(f"Day {day}: {day * 37 % 101} boats came back, with {day**3} fish." for day in range(24))


class WrongResult(Exception):
    """snugfit reported success, and transformers disagrees."""


class Checks:
    """A method for each step. One returns what it measured, or raises."""

    def __init__(self, folder):
        self.folder = folder

    @cached_property
    def reference(self):
        if not reference_path(self.folder).exists():
            raise WrongResult("It takes an encoder-decoder model, for which there is no reference.")
        return load_file(reference_path(self.folder))

    @cached_property
    def model(self):
        return snugfit.load(self.folder, dtype="float32")

    def plan(self):
        plan = snugfit.plan(self.folder, load_in_8bit=True)
        return {"slow_paths": plan.slow_paths, "paths": plan.paths}

    def prefill(self):
        model = self.model
        errors = []
        for index in range(len(PROMPTS)):
            expected = self.reference[f"logits.{index}"]
            logits = model.logits([self.reference[f"ids.{index}"].tolist()])[0]
            if logits.shape != expected.shape:
                raise WrongResult(f"The logits have the shape {list(logits.shape)}, not {list(expected.shape)}.")
            errors.append(((logits - expected).norm() / expected.norm()).item())
            if not errors[-1] < EXACT:
                raise WrongResult(f"The logits of prompt {index} are off by {errors[-1]:.2g}.")
        return {"error": max(errors)}

    def decode(self):
        # The short prompt crosses each window while it decodes. The long one starts past them.
        return {"tokens": [self.generate([index])[0] for index in range(len(PROMPTS))]}

    def batch(self):
        return {"tokens": self.generate(range(len(PROMPTS)))}

    def generate(self, indices):
        prompts = [PROMPTS[index] for index in indices]
        answers = self.model.generate(prompts, max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True)
        return [self.agreeing_tokens(index, answer) for index, answer in zip(indices, answers, strict=True)]

    def agreeing_tokens(self, index, answer):
        """All of them, or those before a near tie that went the other way."""
        expected = self.reference[f"tokens.{index}"].tolist()
        if answer.prompt_tokens != len(self.reference[f"ids.{index}"]):
            raise WrongResult(f"Prompt {index} became {answer.prompt_tokens} tokens.")
        if len(answer.token_ids) != len(expected):
            raise WrongResult(f"Answer {index} has {len(answer.token_ids)} tokens, not {len(expected)}.")
        for step, token in enumerate(answer.token_ids):
            if token == expected[step]:
                continue
            margin = self.reference[f"margins.{index}"][step].item()
            if margin < TIE:
                return step
            raise WrongResult(f"Token {step} of answer {index} is {token}, not {expected[step]} (margin {margin:.2g}).")
        return len(expected)

    def calibration(self):
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch, "compressed")
            text = Path(scratch, "text.txt")
            text.write_text(CALIBRATION_TEXT)
            report = snugfit.compress(
                self.folder, out, scheme="W8A16", data=text, samples=8, seq_len=64, progress=False
            )
            if not report.passed:
                raise WrongResult(f"The compressed model fails: {report.problems[0]}")
            if not report.calibration_tokens:
                raise WrongResult("Nothing was calibrated.")

            text.write_text(PROMPTS[0])
            perplexity = snugfit.verify(out, against=self.folder, data=text, progress=False).source_perplexity
            ids = self.reference["ids.0"]
            logits = self.reference["logits.0"]
            expected = torch.nn.functional.cross_entropy(logits[:-1], ids[1:]).exp().item()
            if perplexity is None or not abs(perplexity / expected - 1) < EXACT:
                raise WrongResult(f"The source's perplexity is {perplexity}, not {expected:.6g}.")

            with snugfit.load(out) as model:
                error = relative_error(model.logits([ids.tolist()])[0].float(), logits)
            if not error < NEAR:
                raise WrongResult(f"The compressed model's logits are off by {error:.2g}.")
        return {"kl": report.kl, "error": error}

    def outcome(self, step):
        try:
            return {"result": "whole", **getattr(self, step)()}
        except WrongResult as error:
            return {"result": "wrong", "message": str(error)}
        except snugfit.SnugfitError as error:
            return {"result": "refused", "message": str(error), "traceback": traceback.format_exc()}
        except Exception as error:
            message = f"{type(error).__name__}: {error}"
            return {"result": "crashed", "message": message, "traceback": traceback.format_exc()}


def check(folder, steps):
    checks = Checks(folder)
    return {step: checks.outcome(step) for step in steps}
