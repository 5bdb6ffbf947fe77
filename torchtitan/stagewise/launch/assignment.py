"""What the launcher tells its ranks about a round, beside the variables that torchrun sets."""

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

_VARIABLE = "STAGEWISE_ASSIGNMENT"


class Assignment(NamedTuple):
    changes: Mapping[str, Any] = {}
    """Keys of the config, with the values that make the job fit this round's ranks."""
    global_batch: int | None = None
    """Given for a job whose number of nodes may change."""
    staying_ranks: int | None = None
    """Given for a round that only hands snapshots over, to so many of its first ranks."""

    def put_in_environment(self) -> None:
        os.environ[_VARIABLE] = json.dumps(self)

    @classmethod
    def from_environment(cls) -> Self:
        """Ranks under plain torchrun have none, and run the config as it is."""
        return cls(*json.loads(os.environ.get(_VARIABLE, "[]")))
