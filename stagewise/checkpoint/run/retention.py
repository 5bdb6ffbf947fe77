"""Which steps a run keeps."""

from collections.abc import Sequence
from dataclasses import dataclass

from stagewise.errors import ConfigError


@dataclass(frozen=True)
class Retention:
    """Keeps the newest ``keep`` steps, or all of them if that is 0."""

    keep: int

    def __post_init__(self) -> None:
        if not is_count(self.keep):
            raise ConfigError(f"keep is {self.keep!r}. Give the number of steps to keep, or 0 to keep all.")

    def expired(self, steps: Sequence[int]) -> list[int]:
        """Which of the committed ``steps`` to delete, newest first."""
        return sorted(steps, reverse=True)[self.keep :] if self.keep else []


def is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0
