"""What the checks have found."""

from dataclasses import dataclass, field


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)  # each fails the model
    warnings: list[str] = field(default_factory=list)
