"""A tokenizer as GGUF holds it."""

import json
import re
from pathlib import Path
from typing import Any

import gguf

from snugfit.checkpoint.jsonfile import read_json
from snugfit.errors import InputError

Token = tuple[str, float, int]  # text, score, type

# llama.cpp has each way of splitting text built in, under a name. These parts of a pattern tell them apart.
_PATTERNS = [(r"\\p{L}+|\\p{N}{1,3}|", "llama-bpe"), (r"\\p{L}+|\\p{N}|", "qwen2")]


class Vocabulary:
    def __init__(self, folder: Path, size: int, adds_start: bool) -> None:
        self.folder, self.size, self.adds_start = folder, size, adds_start
        described = read_json(folder / "tokenizer.json") if (folder / "tokenizer.json").is_file() else {}
        splitter = json.dumps(described.get("pre_tokenizer"))
        if '"ByteLevel"' in splitter:
            self.model, self.splitter = "gpt2", _splitter_name(splitter, folder)
            self.tokens = {
                index: (text, 0.0, int(gguf.TokenType.NORMAL)) for text, index in described["model"]["vocab"].items()
            }
        elif (folder / "tokenizer.model").is_file():
            self.model, self.splitter = "llama", "default"
            self.tokens = _sentencepiece_tokens(folder / "tokenizer.model")
        else:
            raise InputError(f"{folder}: GGUF needs a byte-level tokenizer.json or a tokenizer.model.")
        for token in described.get("added_tokens", []):
            if self.tokens.get(token["id"], ("", 0, 0))[2] != gguf.TokenType.UNKNOWN:
                kind = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
                self.tokens[token["id"]] = token["content"], 0.0, int(kind)

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        unused = 0.0, int(gguf.TokenType.UNUSED)
        texts, scores, types = zip(*(self.tokens.get(i, (f"[PAD{i}]", *unused)) for i in range(self.size)), strict=True)
        writer.add_tokenizer_model(self.model)
        writer.add_tokenizer_pre(self.splitter)
        writer.add_token_list(texts)
        writer.add_token_types(types)
        if self.model == "llama":
            writer.add_token_scores(scores)
        special = gguf.SpecialVocab(self.folder, load_merges=self.model == "gpt2", n_vocab=self.size)
        special.add_special_token["bos"] = self.adds_start
        special.add_to_gguf(writer, quiet=True)


def _splitter_name(splitter: str, folder: Path) -> str:
    steps = sorted(re.findall(r'"type": "(?!Sequence)(\w+)"', splitter))
    if steps == ["ByteLevel"]:
        return "gpt-2"
    if steps == ["ByteLevel", "Digits"] and '"individual_digits": true' in splitter:
        return "smollm"
    for part, name in _PATTERNS:
        if steps == ["ByteLevel", "Split"] and part in splitter:
            return name
    raise InputError(f"{folder / 'tokenizer.json'} splits text in a way whose llama.cpp name snugfit does not know.")


def _sentencepiece_tokens(path: Path) -> dict[int, Token]:
    from sentencepiece import SentencePieceProcessor

    model: Any = SentencePieceProcessor(model_file=str(path))
    kinds = {
        gguf.TokenType.UNKNOWN: model.is_unknown,
        gguf.TokenType.CONTROL: model.is_control,
        gguf.TokenType.UNUSED: model.is_unused,
        gguf.TokenType.BYTE: model.is_byte,
    }
    return {
        index: (
            model.id_to_piece(index),
            model.get_score(index),
            int(next((kind for kind, test in kinds.items() if test(index)), gguf.TokenType.NORMAL)),
        )
        for index in range(model.vocab_size())
    }
