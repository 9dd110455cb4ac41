"""The KL that the fast path adds: its logits against the float32 reference's, on the same weights."""

import argparse
from pathlib import Path

import snugfit
from common import describe_machine, print_table, read_articles

ARTICLES = 2
TOKENS = 512


def added_kl(model: str, articles: list[str]) -> float:
    article_kls = []
    with snugfit.load(model) as fast, snugfit.load(model, dtype="float32") as reference:
        for article in articles:
            ids = fast._prompts.tokenizer.encode(article[: 8 * TOKENS])[:TOKENS]
            expected = reference.logits([ids]).log_softmax(-1)
            actual = fast.logits([ids]).log_softmax(-1)
            token_kls = (expected.exp() * (expected - actual)).sum(-1)
            article_kls.append(token_kls.mean().item())
    return sum(article_kls) / len(article_kls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--text", type=Path, required=True, help="JSONL of articles")
    args = parser.parse_args()

    articles = read_articles(args.text)[:ARTICLES]
    print(describe_machine())
    rows = [[Path(model).name, f"{added_kl(model, articles):.4f}"] for model in args.models]
    print_table(["", "KL"], rows)


if __name__ == "__main__":
    main()
