"""Whether an optimizer's groups can take the saved settings, when the parameters were grouped otherwise then.

Settings are stored for each parameter. Parameters with all the same ones shared a group, unless the save says not.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from stagewise.checkpoint.state.fingerprint import fingerprint
from stagewise.checkpoint.state.items import EQUAL_GROUPS
from stagewise.errors import ConfigError
from stagewise.names import printable, summarize_names

PARAM_GROUPS = "optimizer.param_groups"
"""In ``exclude``, it leaves the groups' settings as they are."""


class Group(NamedTuple):
    """One group of a live optimizer, in a form that is small enough to compare over all ranks."""

    names: str
    saved: bytes
    """The fingerprint of the settings that its parameters were saved with."""
    live: dict[str, tuple[float | bytes, str]]
    """Its own value for each of those: one to compare, and one to show."""


def describe_group(names: Sequence[str], live: Mapping[str, Any], saved: Mapping[str, list[Any]]) -> Group | None:
    """Raise if the group merges groups that differed. ``None`` if it is known to be no part of a larger one.

    Args:
        saved: For each setting, the values that the group's parameters were saved with.
    """
    for key, values in saved.items():
        if len(values) > 1 and len(set(map(_comparable, values))) > 1:
            what = f"{summarize_names(names)} share a group now, but were saved with"
            raise _refusal(what, key, map(_shown, values[:4]))
    if not saved or EQUAL_GROUPS in saved:
        return None
    own = {key: (_comparable(live[key]), _shown(live[key])) for key in saved if key in live}
    return Group(summarize_names(names), fingerprint({key: values[0] for key, values in saved.items()}), own)


def refuse_split_groups(groups: Iterable[Group]) -> None:
    """Raise if one saved group has become two, on any ranks, that would lose their difference."""
    first_with: dict[bytes, Group] = {}
    for group in groups:
        first = first_with.setdefault(group.saved, group)
        for key, (value, shown) in group.live.items():
            if key in first.live and first.live[key][0] != value:
                what = f"{first.names} and {group.names} were saved in one group, but are now in two with"
                raise _refusal(what, key, (first.live[key][1], shown))


def _comparable(value: Any) -> float | bytes:
    """A weight decay of 0 is one of 0.0."""
    return float(value) if isinstance(value, int | float) and not math.isnan(value) else fingerprint(value)


def _shown(value: Any) -> str:
    return printable(f"{value!r:.40}")


def _refusal(what: str, key: str, values: Iterable[str]) -> ConfigError:
    return ConfigError(
        f"{what} different {printable(key)} ({' and '.join(values)}). Nothing was loaded. To keep the saved settings, "
        f"group the parameters as at the save. To keep this optimizer's, and load its state, exclude {PARAM_GROUPS!r}."
    )
