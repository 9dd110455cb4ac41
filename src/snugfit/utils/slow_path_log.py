"""The slow paths that a loaded model has taken."""

import logging
from dataclasses import dataclass, field

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SlowPathLog:
    """Logs each slow path once. A model's plan holds the same list, so it also shows those found as the model runs."""

    sentences: list[str] = field(default_factory=list)
    prefix: str = ""  # of each new sentence

    def report(self, sentence: str) -> None:
        sentence = self.prefix + sentence
        if sentence not in self.sentences:
            self.sentences.append(sentence)
            log.warning("%s", sentence)


def print_slow_paths_of_worker(rank: int) -> None:
    """A worker logs nothing else. A kernel that it rejects while it runs is known only to it."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"Rank {rank}: %(message)s"))
    log.addHandler(handler)
