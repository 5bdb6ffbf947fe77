"""What the ``exclude`` argument of a load covers."""

from collections.abc import Collection, Iterable

from stagewise.checkpoint.format.contents import Role


class Exclusion:
    """Roles, modules or keys of the model, and top-level keys of ``extra`` and ``per_rank``."""

    def __init__(self, exclude: Collection[str]) -> None:
        given = {exclude} if isinstance(exclude, str) else set(exclude)
        self.roles = {role for role in Role if role in given}
        self._names = given - self.roles
        self.unused = set(self._names)
        """The names that have covered nothing so far."""

    def covers(self, name: str) -> bool:
        """Whether the name, or a module above it, was given."""
        found = {given for given in self._prefixes(name) if given in self._names}
        self.unused -= found
        return bool(found)

    def _prefixes(self, name: str) -> Iterable[str]:
        pieces = name.split(".") if self._names else []
        return (".".join(pieces[:end]) for end in range(1, len(pieces) + 1))
