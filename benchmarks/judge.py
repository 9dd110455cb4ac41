"""KL to the original, with every model read and run by stock transformers in float32."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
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
def log_probabilities(model: str | Path, samples: list[list[int]]) -> Iterator[torch.Tensor]:
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    # Unpacked this way, layers still round their inputs as the config says. FP4 unpacks to bfloat16, hence the cast.
    if quantizer := getattr(loaded, "hf_quantizer", None):
        quantizer.compressor.decompress_model(loaded)
    torch.nn.Module.float(loaded)
    for sample in samples:
        yield loaded(torch.tensor([sample])).logits[0].log_softmax(-1)


def mean_kl(expected: Iterable[torch.Tensor], folder: Path, sets: dict[str, list[list[int]]]) -> dict[str, float]:
    """`expected` is the original's log-probabilities for each sample of each set."""
    pairs = zip(expected, log_probabilities(folder, all_samples(sets)), strict=True)
    totals = ((theirs.exp() * (theirs - ours)).sum().item() for theirs, ours in pairs)
    return {name: sum(islice(totals, len(samples))) / sum(map(len, samples)) for name, samples in sets.items()}


def all_samples(sets: dict[str, list[list[int]]]) -> list[list[int]]:
    return [sample for samples in sets.values() for sample in samples]
