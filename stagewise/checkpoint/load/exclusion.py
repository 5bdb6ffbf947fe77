"""What the ``exclude`` argument of a load covers."""

from collections.abc import Collection
from typing import Any

from stagewise.checkpoint.format.index import Role
from stagewise.checkpoint.state.regrouping import PARAM_GROUPS
from stagewise.pipeline.units import parents_of


class Exclusion:
    """Roles, modules or keys of the model, and top-level keys of ``extra`` and ``per_rank``.

    The bare name of a role always means the role. With a dot after it, as in ``"model."``, it is a name like any other.
    """

    def __init__(self, exclude: Collection[str]) -> None:
        given = {exclude} if isinstance(exclude, str) else set(exclude)
        self.roles = {role for role in Role if role in given}
        self.param_groups = PARAM_GROUPS in given
        self._names = {name.removesuffix(".") for name in given - self.roles - {PARAM_GROUPS}}
        self.unused = set(self._names)
        """The names that have covered nothing so far."""

    def covers(self, name: str) -> bool:
        """Whether the name, or a module above it, was given."""
        if not self._names:
            return False
        found = self._names & {name, *filter(None, parents_of([name]))}
        self.unused -= found
        return bool(found)

    def uncovered(self, state: dict[str, Any]) -> dict[str, Any]:
        """``extra`` or ``per_rank`` without the excluded keys that were stored in one table with others."""
        return {key: value for key, value in state.items() if not self.covers(str(key))} if self._names else state
