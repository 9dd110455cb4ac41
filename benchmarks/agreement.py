"""Compares `eval` with its references: perplexity with stock transformers, and GSM8K with lm-eval's `hf` back end."""

import argparse
import math
from typing import NamedTuple

import lm_eval
import torch

import snugfit
from common import describe_machine, print_table
from judge import log_probabilities
from snugfit.engine.loading import open_meta_model
from snugfit.evaluation.comparison.harness import HarnessModel
from snugfit.evaluation.verification.text import data_windows

WINDOW_TOKENS = 512


class Gsm8kResult(NamedTuple):
    strict: int  # the problems that are right by strict match
    flexible: int  # those that are right by the answer's last number
    answers: list[str]


def perplexity_row(model: str, text: str, samples: int) -> list[str]:
    windows = data_windows(open_meta_model(model), text, tokens=samples * WINDOW_TOKENS, length=WINDOW_TOKENS)
    losses = []
    for logprobs, window in zip(log_probabilities(model, windows), windows, strict=True):
        next_tokens = window[1:]
        losses.append(-logprobs[range(len(next_tokens)), next_tokens])
    expected = math.exp(torch.cat(losses).mean())
    actual = snugfit.eval(model, data=text, samples=samples, progress=False).models[0].perplexity
    return [model, f"{actual:.3f}", f"{expected:.3f}", f"{actual / expected - 1:+.3%}"]


def run_gsm8k(problems: int, examples: int, **back_end: object) -> Gsm8kResult:
    output = lm_eval.simple_evaluate(
        tasks=["gsm8k"], limit=problems, num_fewshot=examples, apply_chat_template=True, **back_end
    )
    scores = output["results"]["gsm8k"]
    answer_by_problem = {sample["doc_id"]: sample["resps"][0][0] for sample in output["samples"]["gsm8k"]}
    return Gsm8kResult(
        strict=round(scores["exact_match,strict-match"] * problems),
        flexible=round(scores["exact_match,flexible-extract"] * problems),
        answers=[answer_by_problem[problem] for problem in range(problems)],
    )


def gsm8k_rows(model: str, problems: int, examples: int) -> list[list[object]]:
    model_args = {"pretrained": model, "dtype": "float32"}
    reference = run_gsm8k(problems, examples, model="hf", model_args=model_args, device="cpu", batch_size=10)
    rows: list[list[object]] = [["hf, float32", reference.strict, reference.flexible, ""]]
    for dtype in ("auto", "float32"):
        result = run_gsm8k(problems, examples, model=HarnessModel(model, dtype=dtype, max_model_len=1024))
        pairs = zip(result.answers, reference.answers, strict=True)
        equal = [answer for answer, expected in pairs if answer == expected and answer.strip()]
        rows.append([f"snugfit, {dtype}", result.strict, result.flexible, len(equal)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="the first is an unquantized chat model, and also answers GSM8K")
    parser.add_argument("--text", required=True)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--problems", type=int, default=50)
    parser.add_argument("--examples", type=int, default=1)
    args = parser.parse_args()

    print(describe_machine())
    rows = [perplexity_row(model, args.text, args.samples) for model in args.models]
    print_table(["perplexity", "snugfit", "transformers", "difference"], rows)
    header = [f"of {args.problems}", "right, by strict match", "by the last number", "equal to hf's, not empty"]
    print_table(header, gsm8k_rows(args.models[0], args.problems, args.examples))


if __name__ == "__main__":
    main()
