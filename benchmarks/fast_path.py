"""The KL that the fast path adds: its logits against the float32 reference's, on the same weights."""

import argparse
import json
from pathlib import Path

import snugfit
from common import describe_machine, print_table

ARTICLES, TOKENS = 2, 512


def added_kl(model: str, texts: list[str]) -> float:
    with snugfit.load(model) as fast, snugfit.load(model, dtype="float32") as exact:
        windows = [[fast._prompts.tokenizer.encode(text[: 8 * TOKENS])[:TOKENS]] for text in texts]
        pairs = ((exact.logits(ids).log_softmax(-1), fast.logits(ids).log_softmax(-1)) for ids in windows)
        return sum((theirs.exp() * (theirs - ours)).sum(-1).mean().item() for theirs, ours in pairs) / len(windows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--text", type=Path, required=True, help="JSONL of articles")
    args = parser.parse_args()
    texts = [json.loads(line)["text"] for line in args.text.read_text().splitlines()[:ARTICLES]]
    print(describe_machine())
    print_table(["", "KL"], [[Path(model).name, f"{added_kl(model, texts):.4f}"] for model in args.models])


if __name__ == "__main__":
    main()
