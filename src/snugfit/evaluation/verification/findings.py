"""What the checks have found."""

from dataclasses import dataclass, field


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)  # each fails the model
    warnings: list[str] = field(default_factory=list)

    def warn_once(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)
