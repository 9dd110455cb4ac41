"""Prompt lookup: where a sequence's last tokens have occurred before, what followed them there may follow again."""

from array import array

_NGRAM_SIZES = (16, 8, 4, 3, 2)  # in the order in which they are tried
_TOKEN_BYTES = array("i").itemsize
_LONG_MATCH = 24  # longer ones count alike
_EVEN_MATCH = 4  # the length at which a match is first thought as likely to go on as to end
_LEARNING_RATE = 1 / 8


class PromptLookup:
    """Follows one sequence. Every match is checked against the tokens that come, whether or not it was proposed.

    So the acceptance is measured at no cost, also while it is too low for drafting to pay.
    """

    def __init__(self) -> None:
        self._data = bytearray()  # the tokens so far. Its rfind is far faster than a loop over them.
        self._source = 0  # where the token lies that followed the match
        self._length = 0  # of the match, or 0 if there is none
        # By the length of a match, how often it has gone on for one more token.
        self._acceptance = [length / (length + _EVEN_MATCH) for length in range(_LONG_MATCH + 1)]

    def propose(self, tokens: list[int], max_count: int, min_probability: float = 0.0) -> list[int]:
        """The draft tokens that are at least this likely to be accepted. `tokens` only ever grows."""
        self._follow(tokens)
        if not self._length:
            self._search()
        if not self._length:
            return []

        count = 0
        probability = 1.0
        while count < max_count:
            probability *= self._acceptance[min(self._length + count, _LONG_MATCH)]
            if probability < min_probability:
                break
            count += 1
        following = tokens[self._source : self._source + count]
        proposal = (following * count)[:count]  # a match near the end is a repetition, which goes on
        return [max(0, token) for token in proposal]  # image tokens are negative

    def _follow(self, tokens: list[int]) -> None:
        new_tokens = tokens[len(self._data) // _TOKEN_BYTES :]
        self._data += array("i", new_tokens).tobytes()
        for token in new_tokens:
            if not self._length:
                return
            length = min(self._length, _LONG_MATCH)
            if token == tokens[self._source]:
                self._acceptance[length] += _LEARNING_RATE * (1 - self._acceptance[length])
                self._source += 1
                self._length += 1
            else:
                self._acceptance[length] -= _LEARNING_RATE * self._acceptance[length]
                self._length = 0

    def _search(self) -> None:
        """Finds the latest earlier occurrence of the longest n-gram that the sequence ends with."""
        for ngram_size in _NGRAM_SIZES:
            ngram = self._data[-ngram_size * _TOKEN_BYTES :]
            offset = self._data.rfind(ngram, 0, -_TOKEN_BYTES)
            if offset >= 0 and offset % _TOKEN_BYTES == 0:
                self._source = offset // _TOKEN_BYTES + ngram_size
                self._length = ngram_size
                return
