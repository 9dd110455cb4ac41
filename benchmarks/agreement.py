"""`eval` beside its judges: perplexity beside stock transformers', and GSM8K beside lm-eval's own back end."""

import argparse
import math

import lm_eval
import torch

import snugfit
from common import describe_machine, print_table
from judge import log_probabilities
from snugfit.engine.loading import open_meta_model
from snugfit.evaluation.comparison.harness import HarnessModel
from snugfit.evaluation.verification.text import data_windows


def perplexities(model: str, text: str, samples: int) -> list[str]:
    windows = data_windows(open_meta_model(model), text, samples * 512, 512)
    pairs = zip(log_probabilities(model, windows), windows, strict=True)
    losses = torch.cat([-own[range(len(window) - 1), window[1:]] for own, window in pairs])
    ours = snugfit.eval(model, data=text, samples=samples, progress=False).models[0].perplexity
    return [model, f"{ours:.3f}", f"{math.exp(losses.mean()):.3f}", f"{ours / math.exp(losses.mean()) - 1:+.3%}"]


def answers(problems: int, examples: int, **back_end: object) -> tuple[list[str], list[str]]:
    """The problems that it gets right under each of the task's filters, and what it wrote."""
    asking = {"num_fewshot": examples, "apply_chat_template": True}
    found = lm_eval.simple_evaluate(tasks=["gsm8k"], limit=problems, **asking, **back_end)
    scores = (found["results"]["gsm8k"][f"exact_match,{kind}"] for kind in ("strict-match", "flexible-extract"))
    texts = {sample["doc_id"]: sample["resps"][0][0] for sample in found["samples"]["gsm8k"]}
    return [f"{score * problems:.0f}" for score in scores], [texts[problem] for problem in range(problems)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="the first is an unquantized chat model, and also answers GSM8K")
    parser.add_argument("--text", required=True)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--problems", type=int, default=50)
    parser.add_argument("--examples", type=int, default=1)
    args = parser.parse_args()

    print(describe_machine())
    rows = [perplexities(model, args.text, args.samples) for model in args.models]
    print_table(["perplexity", "snugfit", "transformers", "difference"], rows)
    stock, asked = {"pretrained": args.models[0], "dtype": "float32"}, (args.problems, args.examples)
    their_scores, theirs = answers(*asked, model="hf", model_args=stock, device="cpu", batch_size=10)
    rows = [["hf, float32", *their_scores, ""]]
    for dtype in ("auto", "float32"):
        scores, ours = answers(*asked, model=HarnessModel(args.models[0], dtype=dtype, max_model_len=1024))
        rows.append([f"snugfit, {dtype}", *scores, sum(a == b for a, b in zip(ours, theirs, strict=True) if a.strip())])
    print_table([f"of {args.problems}", "right, strict", "right, flexible", "equal to hf's, not empty"], rows)


if __name__ == "__main__":
    main()
