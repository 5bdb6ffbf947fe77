"""Who owns each name: layouts, planning, the name-preserving split, tied weights and leaving the meta device."""

from typing import TYPE_CHECKING

from stagewise._exports import lazy_exports
from stagewise.pipeline.layout import Layout as Layout
from stagewise.pipeline.layout import Stage as Stage

if TYPE_CHECKING:  # These need torch, and `import stagewise` comes through here for the layout.
    from stagewise.pipeline.computed_buffers import is_transformers_model as is_transformers_model
    from stagewise.pipeline.costs import Workload as Workload
    from stagewise.pipeline.emptied_buffers import restore_computed_buffers as restore_computed_buffers
    from stagewise.pipeline.materialization import materialize as materialize
    from stagewise.pipeline.planning import Placement as Placement
    from stagewise.pipeline.planning import StageSize as StageSize
    from stagewise.pipeline.planning import plan_stages as plan_stages
    from stagewise.pipeline.planning import size_of as size_of
    from stagewise.pipeline.planning import stage_layers as stage_layers
    from stagewise.pipeline.planning import stage_sizes as stage_sizes
    from stagewise.pipeline.planning import stage_units as stage_units
    from stagewise.pipeline.planning import tensors_by_stage as tensors_by_stage
    from stagewise.pipeline.split import split_model as split_model
    from stagewise.pipeline.structure import keep_modules as keep_modules
    from stagewise.pipeline.ties import TiedWeights as TiedWeights
    from stagewise.pipeline.wrappers import canonical_names as canonical_names
    from stagewise.pipeline.wrappers import without_peft as without_peft
else:
    __all__, __getattr__ = lazy_exports(__name__)
