"""The slow paths that a loaded model has taken."""

import logging
from dataclasses import dataclass, field

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SlowPathLog:
    """Logs each slow path once. A model's plan holds the same list, so it also shows those found as the model runs."""

    sentences: list[str] = field(default_factory=list)

    def report(self, sentence: str) -> None:
        if sentence not in self.sentences:
            self.sentences.append(sentence)
            log.warning("%s", sentence)
