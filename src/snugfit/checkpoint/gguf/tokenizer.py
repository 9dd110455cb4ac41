"""The tokenizer files of transformers that give the ids which llama.cpp gives for a GGUF."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from snugfit.checkpoint.gguf.metadata import Metadata
from snugfit.checkpoint.gguf.splitters import splitter_named
from snugfit.checkpoint.sidefiles import FROM_GGUF
from snugfit.utils.errors import InputError

SPACE = "▁"  # how SentencePiece spells a space
# llama.cpp takes these for control tokens that end an answer, whatever the file says of them.
END_NAMES = frozenset(
    {"</s>", "<eos>", "<EOT>", "<end_of_turn>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "<end_of_utterance>"}
    | {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>"}
)
# In a model named Phi-3, every special token but these takes the whitespace after it.
PHI3_UNSTRIPPED = frozenset({"<unk>", "<s>", "<|endoftext|>"})
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_ADDS_BOS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "lfm2", "tekken", "pixtral")
_SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
_TEMPLATE = "tokenizer.chat_template"


class GgufTokenizer:
    def __init__(self, metadata: Metadata) -> None:
        self.metadata = metadata
        self.kind = metadata.get("tokenizer.ggml.model", "none")
        self.tokens: list[str] = metadata.get("tokenizer.ggml.tokens", [])
        self.types: list[int] = metadata.get("tokenizer.ggml.token_type", [TokenType.NORMAL] * len(self.tokens))
        self.ids = {}
        for index, (token, kind) in enumerate(zip(self.tokens, self.types, strict=True)):
            is_padding = kind == TokenType.UNUSED and token.startswith("[PAD")
            if token and not is_padding:
                self.ids[token] = index

    def id_of(self, role: str) -> int | None:
        index = self.metadata.get(f"tokenizer.ggml.{role}_token_id")
        return index if index in range(len(self.tokens)) else None

    def end_ids(self) -> list[int]:
        stated = [self.id_of(role) for role in ("eos", "eot", "eom")]
        names = END_NAMES
        if {"<|return|>", "<|call|>"} <= self.ids.keys():  # in harmony, <|end|> closes only a thought
            names -= {"<|end|>"}
        if "<|tool_response>" in self.ids or self.kind == "gpt2":  # there, </s> is a tag of HTML unless it is stated
            names -= {"</s>"}
        named = sorted(self.ids[name] for name in names if name in self.ids)
        return [index for index in dict.fromkeys([*stated, *named]) if index is not None]

    def save(self, folder: Path, named_tokens: Mapping[str, str]) -> None:
        """`named_tokens` are those that a processor asks its tokenizer for, such as `image_token`."""
        if not self.tokens:
            return
        roles = {name: self.id_of(role) for name, role in _ROLES.items()}
        config: dict[str, Any] = {name: self.tokens[index] for name, index in roles.items() if index is not None}
        self._backend(also_special={*config.values(), *named_tokens.values()}).save(
            str(folder / "tokenizer.json"), False
        )
        config |= {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": dict(named_tokens)}
        config[FROM_GGUF] = True
        config["chat_template"] = self._templates()
        (folder / "tokenizer_config.json").write_text(json.dumps(config))

    def _templates(self) -> str | list[dict[str, str]] | None:
        default = self.metadata.get(_TEMPLATE)
        names = self.metadata.get("tokenizer.chat_templates", [])
        if not names:
            return default
        templates = {"default": default} | {name: self.metadata.get(f"{_TEMPLATE}.{name}") for name in names}
        return [{"name": name, "template": text} for name, text in templates.items() if text]

    def _backend(self, also_special: set[str]) -> Tokenizer:
        if self.kind == "gpt2":
            tokenizer = self._byte_level()
        elif self.kind in ("llama", "gemma4"):
            tokenizer = self._sentencepiece()
        else:
            raise InputError(f"{self.metadata.path} has a tokenizer of kind {self.kind!r:.40}, which is not read.")
        name = str(self.metadata.get("general.name")).lower()
        is_phi3 = "phi-3" in name or "phi3" in name
        special = also_special | {self.tokens[index] for index in self.end_ids()}
        added = []
        for token, index in self.ids.items():
            kind = self.types[index]
            if kind in _SPECIAL_TYPES or kind == TokenType.USER_DEFINED or token in special:
                is_special = kind in _SPECIAL_TYPES or token in special
                strips = is_phi3 and token not in PHI3_UNSTRIPPED
                added.append(AddedToken(token, special=is_special, normalized=False, rstrip=strips))
        tokenizer.add_tokens(added)
        tokenizer.post_processor = self._post_processor()
        return tokenizer

    def _byte_level(self) -> Tokenizer:
        name = self.metadata.get("tokenizer.ggml.pre", "default")
        splitter = splitter_named(name)
        if splitter is None:
            cause = "does not say how text is split" if name == "default" else f"splits text as {name!r:.40}"
            raise InputError(
                f"{self.metadata.path} {cause} (tokenizer.ggml.pre), and with another rule the model would get other "
                "tokens than it was trained on. Take a newer file, or the model's original checkpoint."
            )
        tokenizer = Tokenizer(models.BPE(self.ids, self._stated_merges(), ignore_merges=splitter.ignore_merges))
        tokenizer.pre_tokenizer = splitter.pre_tokenizer
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self) -> Tokenizer:
        merges = self._stated_merges() if self.kind == "gemma4" else self._merges_by_score()
        tokenizer = Tokenizer(models.BPE(self.ids, merges, byte_fallback=True))
        normalizing: list[Any] = [normalizers.Replace(" ", SPACE)]
        decoding: list[Any] = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self.metadata.get("tokenizer.ggml.add_space_prefix", self.kind == "llama"):
            normalizing.insert(0, normalizers.Prepend(SPACE))
            decoding.append(decoders.Strip(" ", left=1))
        tokenizer.normalizer = normalizers.Sequence(normalizing)
        tokenizer.decoder = decoders.Sequence(decoding)
        return tokenizer

    def _stated_merges(self) -> list[tuple[str, str]]:
        merges = []
        for merge in self.metadata["tokenizer.ggml.merges"]:
            space = merge.find(" ", 1)
            left = merge[:space]
            right = merge[space + 1 :]
            if left in self.ids and right in self.ids and left + right in self.ids:
                merges.append((left, right))
        return merges

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins the pair that makes the token of the highest score, however that token is cut."""
        scores = self.metadata.get("tokenizer.ggml.scores", [0.0] * len(self.tokens))
        ranked = []
        for token, index in self.ids.items():
            if self.types[index] not in (TokenType.NORMAL, TokenType.USER_DEFINED):
                continue
            for cut in range(1, len(token)):
                if token[:cut] in self.ids and token[cut:] in self.ids:
                    # Of equal scores the leftmost pair wins, which in a run of spaces is the one that has grown most.
                    ranked.append((-scores[index], -cut, index, token[:cut], token[cut:]))
        return [(left, right) for *_, left, right in sorted(ranked)]

    def _post_processor(self) -> Any:
        adds_bos = self.kind != "gpt2" or self.metadata.get("tokenizer.ggml.pre") in _ADDS_BOS
        pieces = ["$A"]
        special_tokens = []
        for role, default, position in (("bos", adds_bos, 0), ("eos", False, 2)):
            index = self.id_of(role)
            is_added = self.metadata.get(f"tokenizer.ggml.add_{role}_token", default)
            if role == "bos" and self.kind == "gemma4":  # early files say otherwise, and llama.cpp overrules them
                is_added = True
            if index is not None and is_added:
                pieces.insert(position, role)
                special_tokens.append({"id": role, "ids": [index], "tokens": [self.tokens[index]]})
        return processors.TemplateProcessing(single=pieces, pair=[*pieces, "$B:1"], special_tokens=special_tokens)
