"""llama.cpp's pre-tokenizers. A GGUF cannot hold a pattern, only the name of one that is built in."""

from dataclasses import dataclass
from functools import cached_property

from tokenizers import Regex
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split


@dataclass(frozen=True)
class Splitter:
    patterns: tuple[str, ...]  # each splits the pieces that the one before it left
    ignore_merges: bool = False  # a word that is a token is taken whole

    def words(self, text: str) -> list[str]:
        """The text's words, spelled as in the vocabulary with one character for each byte."""
        return [word for word, _ in self.pre_tokenizer.pre_tokenize_str(text)]

    @cached_property
    def pre_tokenizer(self) -> Sequence:
        splits = [Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return Sequence([*splits, ByteLevel(add_prefix_space=False, use_regex=False)])


_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORD = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
# llama.cpp knows the case of ASCII letters only, and counts any other letter as both.
_UPPER = r"[\p{L}\p{M}&&[^a-z]]"
_LOWER = r"[\p{L}\p{M}&&[^A-Z]]"
_CASED_WORD = f"{_LEAD}(?:{_UPPER}*{_LOWER}+)|{_LEAD}(?:{_UPPER}+{_LOWER}*)"

_GPT2 = rf"'(?:[stmd]|re|ve|ll)| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_WORD}|{_THREE_DIGITS}|{_SIGNS}[\r\n]*|{_BLANKS}"
_QWEN35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_BLANKS}"
_GPT4O = rf"(?:{_CASED_WORD})(?:{_CONTRACTION})?|{_THREE_DIGITS}|{_SIGNS}[\r\n/]*|{_BLANKS}"
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"  # noqa: RUF001
_DEEPSEEK_CJK = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_SIGNS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_DEEPSEEK_V3 = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _BLANKS

# One name for each behaviour, the commonest first.
SPLITTERS = {
    "gpt-2": Splitter((_GPT2,)),
    "smollm": Splitter((_DIGIT, _GPT2)),
    "llama-bpe": Splitter((_LLAMA3,), ignore_merges=True),
    "smaug-bpe": Splitter((_LLAMA3,)),
    "qwen2": Splitter((rf"{_WORD}|{_DIGIT}|{_SIGNS}[\r\n]*|{_BLANKS}",)),
    "qwen35": Splitter((_QWEN35,)),
    "tekken": Splitter((rf"{_CASED_WORD}|{_DIGIT}|{_SIGNS}[\r\n/]*|{_BLANKS}",), ignore_merges=True),
    "gpt-4o": Splitter((_GPT4O,)),
    "seed-coder": Splitter((rf"{_WORD}|{_DIGIT}|{_SIGNS}|{_BLANKS}",)),
    "minicpm5": Splitter((_THREE_DIGITS, rf"{_WORD}|\p{{N}}+|{_SIGNS}[\r\n]*|{_BLANKS}"), ignore_merges=True),
    "deepseek-llm": Splitter(
        (r"[\r\n]", r"\s?[\p{Lu}\p{Ll}\p{Lt}]+", _DEEPSEEK_SIGNS, r"\s+$", _DEEPSEEK_CJK, r"\p{N}+")
    ),
    "deepseek-coder": Splitter((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)),
    "deepseek-v3": Splitter((_THREE_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_V3)),
    "bloom": Splitter((_BLOOM,)),
    "viking": Splitter((_BLOOM, _DIGIT)),
}

# llama.cpp's other names for each of those.
_ALIASES = {
    "gpt-2": "phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4",
    "smollm": "starcoder refact command-r codeshell exaone minerva-7b mellum2",
    "llama-bpe": "llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 glm4 glm5",
    "smaug-bpe": "dbrx chatglm-bpe",
    "qwen2": "deepseek-r1-qwen kormo f2llmv2 domyn-edge stablelm2 hunyuan solar-open megrez grok-2",
    "tekken": "pixtral",
    "gpt-4o": "llama4 kanana2 talkie minimax-m2",
    "deepseek-v3": "hunyuan-dense joyai-llm hy_v4",
    "bloom": "poro-chat gpt3-finnish",
}


def splitter_named(name: str) -> Splitter | None:
    for usual_name, aliases in _ALIASES.items():
        if name in aliases.split():
            return SPLITTERS[usual_name]
    return SPLITTERS.get(name)
