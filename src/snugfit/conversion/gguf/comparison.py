"""Compares the token ids that llama.cpp would get from a GGUF's fields with those that transformers gives."""

import unicodedata

from gguf import TokenType
from tokenizers import decoders
from tokenizers.pre_tokenizers import ByteLevel

from snugfit.checkpoint.gguf.tokenizer import END_NAMES, SPACE
from snugfit.conversion.gguf import probes
from snugfit.conversion.gguf.reference import ReferenceTokenizer
from snugfit.conversion.gguf.translation import refuse
from snugfit.conversion.gguf.vocabulary import SPM, Vocabulary
from snugfit.model.tokenizer import Tokenizer
from snugfit.utils.errors import InputError

_SAMPLED_TOKENS = 2000
_TOKENS_PER_TEXT = 4
_MATCHING_SETTINGS = ("lstrip", "rstrip", "single_word")


def compare(vocabulary: Vocabulary, tokenizer: Tokenizer) -> list[str]:
    """Refuses a vocabulary that gives other ids. Returns notes on the differences that every GGUF of its kind has."""
    comparison = _Comparison(vocabulary, tokenizer)
    comparison.check_added_tokens()
    comparison.check_ordinary_text()
    comparison.check_chat()
    comparison.note_odd_text()
    return list(comparison.notes.values())


class _Comparison:
    def __init__(self, vocabulary: Vocabulary, tokenizer: Tokenizer) -> None:
        self.vocabulary = vocabulary
        self.tokenizer = tokenizer
        self.reference = ReferenceTokenizer(vocabulary)
        self.notes: dict[str, str] = {}  # one for each cause
        self._byte_level = ByteLevel(add_prefix_space=False, use_regex=False)

    def check_added_tokens(self) -> None:
        backend = self.tokenizer.backend
        never_in_prompts = {backend.pad_token_id, backend.unk_token_id} - {backend.bos_token_id, backend.eos_token_id}
        for index, token in backend.added_tokens_decoder.items():
            if index >= len(self.vocabulary.tokens):
                self.notes.setdefault("size", f"The GGUF leaves out {token.content!r}, which the model has no row for.")
                continue
            content = token.content
            if self.vocabulary.types[index] == TokenType.NORMAL:
                content = content.replace(SPACE, " ")
            settings = " and ".join(setting for setting in _MATCHING_SETTINGS if getattr(token, setting))
            cause = f"llama.cpp has no {settings} for {token.content!r}" if settings else ""
            text = self._encodable(probes.around(content))
            if index in never_in_prompts:
                self._note_if_different(text, cause or f"llama.cpp always takes {content!r} for one token")
            else:
                self._require_same_ids(text, cause)

    def check_ordinary_text(self) -> None:
        for text in (*probes.ORDINARY, *self._sampled_words()):
            self._require_same_ids(self._encodable(text))
        text = self._encodable(probes.ORDINARY[0])
        expected = self.tokenizer.backend(text).input_ids
        actual = self.reference.encode(text, add_special=True)
        if actual != expected:
            refuse(self.tokenizer, _difference(text, expected, actual))

    def check_chat(self) -> None:
        if not self.tokenizer.has_template:
            return
        try:
            chat = self.tokenizer.render(probes.CHAT, add_generation_prompt=True)
        except InputError as error:
            self.notes["chat"] = f"No chat was compared with the GGUF's tokenizer. {error}"
        else:
            self._require_same_ids(self._encodable(chat))

    def note_odd_text(self) -> None:
        self._note_if_different(self._encodable(probes.DECOMPOSED), "llama.cpp does not normalize to NFC")
        self._note_if_different(self._encodable(probes.MIXED_CASE), "llama.cpp knows the case of ASCII letters only")
        for token in sorted(END_NAMES & self.reference.special):
            self._note_if_different(token, f"llama.cpp takes {token!r} for an end token")
        for text in probes.ORDINARY:
            self._note_if_different(text, "llama.cpp drops bytes that the vocabulary has no token for")

    def _require_same_ids(self, text: str, cause: str = "") -> None:
        difference = self._compare(text)
        if difference:
            refuse(self.tokenizer, f"{cause}, so {difference}" if cause else difference)

    def _note_if_different(self, text: str, cause: str) -> None:
        if self._compare(text):
            self.notes.setdefault(cause, f"{cause}, so its ids differ from transformers' on text such as {text!r}.")

    def _compare(self, text: str) -> str | None:
        expected = self.tokenizer.unlimited_ids(text)
        actual = self.reference.encode(text)
        if actual == expected:
            return None
        if self.vocabulary.add_space_prefix and self._differs_in_prefix_only(text, expected):
            self.notes["prefix"] = (
                "llama.cpp adds SentencePiece's space after every special token, and before a leading space. "
                "transformers does not always (see the tokenizer's legacy setting), so a prompt may gain a space there."
            )
            return None
        return _difference(text, expected, actual)

    def _differs_in_prefix_only(self, text: str, expected: list[int]) -> bool:
        """Whether adding or removing SentencePiece's leading spaces makes llama.cpp's ids the expected ones.

        GGUF has one switch for all these spaces. It is set to suit the first word of a plain text.
        """
        remainders = [expected]  # what is left of `expected` after each way of matching the fragments so far
        for position, fragment in enumerate(self.reference.fragments(text)):
            encodings = self._possible_encodings(fragment, is_first=position == 0)
            remainders = [rest[len(ids) :] for rest in remainders for ids in encodings if rest[: len(ids)] == ids]
        return [] in remainders

    def _possible_encodings(self, fragment: str | int, is_first: bool) -> list[list[int]]:
        encode = self.reference.encode_fragment
        if isinstance(fragment, int):
            return [[fragment], [*encode(" "), fragment]] if is_first else [[fragment]]
        if is_first and not fragment.startswith(" "):
            return [encode(" " + fragment)]
        return [encode(" " + fragment), encode(fragment)]

    def _sampled_words(self) -> list[str]:
        """Texts made of tokens from all over the vocabulary, to try merges that the fixed texts never reach."""
        vocabulary = self.vocabulary
        tokens = []
        for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True):
            if kind == TokenType.NORMAL and token not in self.reference.special:
                tokens.append(token)
        stride = len(tokens) // _SAMPLED_TOKENS + 1
        tokens = tokens[::stride]
        if vocabulary.model == SPM:
            words = [token.replace(SPACE, " ") for token in tokens]
        else:
            words = [decoders.ByteLevel().decode([token]) for token in tokens]
        texts = (" ".join(words[start : start + _TOKENS_PER_TEXT]) for start in range(0, len(words), _TOKENS_PER_TEXT))
        return [unicodedata.normalize("NFC", text) for text in texts]

    def _encodable(self, text: str) -> str:
        """The text without the characters for which a small byte-level vocabulary lacks a byte."""
        if self.vocabulary.model == SPM:
            return text
        characters: set[str] = set()
        for fragment in self.reference.fragments(text):
            if isinstance(fragment, str):
                characters.update(fragment)
        for character in characters:
            byte_symbols, _ = self._byte_level.pre_tokenize_str(character)[0]
            if not all(symbol in self.reference.ids for symbol in byte_symbols):
                text = text.replace(character, "")
        return text


def _difference(text: str, expected: list[int], actual: list[int]) -> str:
    start = 0
    while expected[start : start + 1] == actual[start : start + 1]:
        start += 1
    shown = slice(start, start + 6)
    return f"in {text!r}, from token {start} on, transformers gives {expected[shown]} and llama.cpp {actual[shown]}"
