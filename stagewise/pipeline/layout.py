"""The layout: which stage owns each name of the unsplit model. Plain data, with no torch in it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any


@dataclass(frozen=True)
class Stage:
    """One pipeline stage: its place in the pipeline, its pipeline rank, and what it holds."""

    index: int
    rank: int
    modules: tuple[str, ...]
    """Names in the unsplit model, of modules or of parameters that a parent holds directly."""


@dataclass(frozen=True)
class Layout:
    """A model's stages, with the facts about the unsplit model that a checkpoint is checked against."""

    stages: tuple[Stage, ...]
    shapes: Mapping[str, tuple[int, ...] | None] = field(repr=False, hash=False)
    """Every key of the unsplit model's ``state_dict()``, in its order. A value that is no tensor has ``None``."""
    ties: tuple[tuple[str, ...], ...] = ()
    """Groups of keys that are one tensor in the unsplit model. A group is stored under its first key."""
    shared: tuple[str, ...] = ()
    """Keys that every stage holds: buffers of a parent whose children lie on several stages."""
    transposes: tuple[tuple[str, str], ...] = ()
    """Pairs of keys of which the second is the first, transposed. They train as a tie, and each is stored."""

    @property
    def pp_degree(self) -> int:
        return max(stage.rank for stage in self.stages) + 1

    @property
    def tie_groups(self) -> list[tuple[str, ...]]:
        """The groups of keys that train as one weight: ``ties``, joined by ``transposes``."""
        groups = {tie[0]: tie for tie in self.ties}
        for first, second in self.transposes:
            groups[first] = groups.get(first, (first,)) + groups.pop(second, (second,))
        return list(groups.values())

    @property
    def transposed(self) -> frozenset[str]:
        """The keys that hold the weight of their group transposed."""
        ties = {tie[0]: tie for tie in self.ties}
        return frozenset(key for _, second in self.transposes for key in ties.get(second, (second,)))

    def stages_on(self, pp_rank: int) -> tuple[Stage, ...]:
        """The stages of one pipeline rank, in the order of the parts that ``split_model`` returns."""
        return tuple(stage for stage in self.stages if stage.rank == pp_rank)

    def owner(self, name: str) -> Stage | None:
        """The stage that holds ``name``, or ``None`` if the name is shared or unknown."""
        while name not in self._stage_of_module:
            if not name:
                return None
            name = name.rpartition(".")[0]
        return self._stage_of_module[name]

    def to_json(self) -> dict[str, Any]:
        return {
            "stages": [{"index": s.index, "rank": s.rank, "modules": list(s.modules)} for s in self.stages],
            "shapes": {name: None if shape is None else list(shape) for name, shape in self.shapes.items()},
            "ties": [list(tie) for tie in self.ties],
            "shared": list(self.shared),
            **({"transposes": [list(pair) for pair in self.transposes]} if self.transposes else {}),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Layout":
        return cls(
            stages=tuple(Stage(int(s["index"]), int(s["rank"]), tuple(s["modules"])) for s in data["stages"]),
            shapes={name: None if shape is None else tuple(shape) for name, shape in data["shapes"].items()},
            ties=tuple(tuple(tie) for tie in data["ties"]),
            shared=tuple(data["shared"]),
            transposes=tuple((first, second) for first, second in data.get("transposes", ())),
        )

    @cached_property
    def _stage_of_module(self) -> dict[str, Stage]:
        return {module: stage for stage in self.stages for module in stage.modules}
