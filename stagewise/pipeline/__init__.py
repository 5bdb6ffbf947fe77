"""Who owns each name: layouts, planning, the name-preserving split, tied weights and leaving the meta device."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stagewise.pipeline.layout import Layout, Stage

if TYPE_CHECKING:
    from stagewise.pipeline.emptied_buffers import restore_computed_buffers
    from stagewise.pipeline.materialization import materialize
    from stagewise.pipeline.planning import Placement, StageSize, plan_stages, stage_layers, stage_sizes, stage_units
    from stagewise.pipeline.split import split_model
    from stagewise.pipeline.structure import keep_modules
    from stagewise.pipeline.ties import TiedWeights
    from stagewise.pipeline.wrappers import canonical_names

# These need torch, and `import stagewise` comes through here for the layout.
_ON_FIRST_USE = {
    "Placement": "planning",
    "StageSize": "planning",
    "TiedWeights": "ties",
    "canonical_names": "wrappers",
    "keep_modules": "structure",
    "materialize": "materialization",
    "plan_stages": "planning",
    "restore_computed_buffers": "emptied_buffers",
    "split_model": "split",
    "stage_layers": "planning",
    "stage_sizes": "planning",
    "stage_units": "planning",
}

__all__ = [
    "Layout",
    "Placement",
    "Stage",
    "StageSize",
    "TiedWeights",
    "canonical_names",
    "keep_modules",
    "materialize",
    "plan_stages",
    "restore_computed_buffers",
    "split_model",
    "stage_layers",
    "stage_sizes",
    "stage_units",
]


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_ON_FIRST_USE[name]}"), name)
