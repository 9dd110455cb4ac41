"""How llama.cpp tokenizes, from a GGUF's fields alone. The rules are those of its src/llama-vocab.cpp."""

import string
from collections.abc import Callable, Iterable
from itertools import pairwise
from math import inf

from gguf import TokenType

from snugfit.checkpoint.gguf.splitters import SPLITTERS
from snugfit.checkpoint.gguf.tokenizer import END_NAMES, PHI3_UNSTRIPPED, SPACE
from snugfit.conversion.gguf.vocabulary import SPM, Vocabulary

_SPECIAL_TYPES = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)


class ReferenceTokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.ids = {token: index for index, token in enumerate(vocabulary.tokens)}
        self.special: set[str] = set()
        for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True):
            if kind in _SPECIAL_TYPES or token in END_NAMES:
                self.special.add(token)
        self.stripped = self.special - PHI3_UNSTRIPPED if "phi-3" in vocabulary.name.lower() else set()
        self._merge_ranks: dict[str, int] = {}
        for rank, merge in enumerate(vocabulary.merges):
            self._merge_ranks.setdefault(merge, rank)
        self._special_initials = {token[0] for token in self.special}
        self._special_lengths = {len(token) for token in self.special}

    def encode(self, text: str, add_special: bool = False) -> list[int]:
        vocabulary = self.vocabulary
        prefix = " " if vocabulary.model == SPM and vocabulary.add_space_prefix else ""
        ids = []
        if add_special and vocabulary.add_bos:
            ids.append(vocabulary.special_ids["bos"])
        for fragment in self.fragments(text):
            if isinstance(fragment, int):
                ids.append(fragment)
            else:
                ids += self.encode_fragment(prefix + fragment)
        if add_special and vocabulary.add_eos:
            ids.append(vocabulary.special_ids["eos"])
        return ids

    def fragments(self, text: str) -> list[str | int]:
        """Splits the text into the ids of special tokens and the text between them. The longest token goes first."""
        starts = [start for start, character in enumerate(text) if character in self._special_initials]
        substrings = {text[start : start + length] for start in starts for length in self._special_lengths}
        present = substrings & self.special
        if not present:
            return [text] if text else []
        token = max(present, key=lambda token: (len(token.encode()), -self.ids[token]))
        before, _, after = text.partition(token)
        if token in self.stripped:
            after = after.lstrip(string.whitespace)
        return [*self.fragments(before), self.ids[token], *self.fragments(after)]

    def encode_fragment(self, text: str) -> list[int]:
        return self._spm(text) if self.vocabulary.model == SPM else self._bpe(text)

    def _spm(self, text: str) -> list[int]:
        def rank(left: str, right: str) -> float:
            index = self.ids.get(left + right)
            return inf if index is None else -self.vocabulary.scores[index]

        pieces = []
        for piece in _merged(text.replace(" ", SPACE), rank):
            if piece in self.ids:
                pieces.append(piece)
            else:
                pieces += [byte_token(byte) for byte in piece.encode()]
        return [self.ids[piece] for piece in pieces]

    def _bpe(self, text: str) -> list[int]:
        splitter = SPLITTERS[self.vocabulary.pre]
        pieces = []
        for word in splitter.words(text):
            if splitter.ignore_merges and word in self.ids:
                pieces.append(word)
            else:
                pieces += _merged(word, lambda left, right: self._merge_ranks.get(f"{left} {right}", inf))
        return [self.ids[piece] for piece in pieces if piece in self.ids]  # a byte with no token is dropped


def byte_token(byte: int) -> str:
    return f"<0x{byte:02X}>"


def _merged(characters: Iterable[str], rank: Callable[[str, str], float]) -> list[str]:
    """Merges the adjacent pair of lowest rank, the leftmost of equals, until no pair has a finite rank."""
    pieces = list(characters)
    while len(pieces) > 1:
        ranks = [rank(left, right) for left, right in pairwise(pieces)]
        if min(ranks) == inf:
            break
        best = ranks.index(min(ranks))
        pieces[best : best + 2] = [pieces[best] + pieces[best + 1]]
    return pieces
