"""KL to the original, with every model read and run by stock transformers in float32."""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

WIKI_WINDOWS_AN_ARTICLE, WINDOW_TOKENS, CHATS = 2, 512, 64


def evaluation_sets(model: str, wiki: Path, gsm8k: Path) -> dict[str, list[list[int]]]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    articles = [tokenizer(json.loads(line)["text"], verbose=False).input_ids for line in wiki.read_text().splitlines()]
    starts = range(0, WIKI_WINDOWS_AN_ARTICLE * WINDOW_TOKENS, WINDOW_TOKENS)
    problems = [json.loads(line) for line in gsm8k.read_text().splitlines()[:CHATS]]
    chats = [
        [{"role": "user", "content": problem["question"]}, {"role": "assistant", "content": problem["answer"]}]
        for problem in problems
    ]
    return {
        "WikiText": [ids[i : i + WINDOW_TOKENS] for ids in articles for i in starts if len(ids) >= i + WINDOW_TOKENS],
        "GSM8K chats": [tokenizer.apply_chat_template(chat, return_dict=False) for chat in chats],
    }


@torch.no_grad()
def mean_kl(original: str, folders: list[Path], sets: dict[str, list[list[int]]]) -> list[dict[str, float]]:
    reference, *models = (AutoModelForCausalLM.from_pretrained(m, dtype=torch.float32) for m in (original, *folders))
    results = [dict.fromkeys(sets, 0.0) for _ in models]
    for name, samples in sets.items():
        tokens = sum(map(len, samples))
        for sample in samples:
            ids = torch.tensor([sample])
            expected = reference(ids).logits.log_softmax(-1)
            for model, result in zip(models, results, strict=True):
                actual = model(ids).logits.log_softmax(-1)
                result[name] += (expected.exp() * (expected - actual)).sum().item() / tokens
    return results
