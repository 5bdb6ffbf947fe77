"""Looking at, verifying, repairing and converting checkpoints in one process. Each function returns plain data."""

from typing import TYPE_CHECKING

from stagewise._exports import lazy_exports

if TYPE_CHECKING:  # These need torch, and `stagewise --help` must not wait for it.
    from stagewise.checkpoint.format.builder import build_checkpoint as build_checkpoint
    from stagewise.checkpoint.format.index import Role as Role
    from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint as StoredCheckpoint
    from stagewise.checkpoint.format.tensor_bytes import same_bits as same_bits
    from stagewise.checkpoint.run.step_folders import RunFolder as RunFolder
    from stagewise.checkpoint.run.step_folders import find_run as find_run
    from stagewise.huggingface.folder_writer import Written as Written
    from stagewise.tools.average import average_checkpoints as average_checkpoints
    from stagewise.tools.diff import Comparison as Comparison
    from stagewise.tools.diff import Tolerance as Tolerance
    from stagewise.tools.diff import diff_checkpoints as diff_checkpoints
    from stagewise.tools.export import export_to_file as export_to_file
    from stagewise.tools.export_hf import export_folder as export_folder
    from stagewise.tools.export_hf import export_pretrained as export_pretrained
    from stagewise.tools.export_hf import has_transformers_names as has_transformers_names
    from stagewise.tools.export_hf import match_stored_keys as match_stored_keys
    from stagewise.tools.findings import Finding as Finding
    from stagewise.tools.inspect import Overview as Overview
    from stagewise.tools.inspect import RunOverview as RunOverview
    from stagewise.tools.inspect import inspect_checkpoint as inspect_checkpoint
    from stagewise.tools.inspect import inspect_run as inspect_run
    from stagewise.tools.paths import TORCH_SUFFIXES as TORCH_SUFFIXES
    from stagewise.tools.paths import open_step as open_step
    from stagewise.tools.paths import unused_folder as unused_folder
    from stagewise.tools.progress import Meter as Meter
    from stagewise.tools.progress import Progress as Progress
    from stagewise.tools.reference_model import ExpectedKeys as ExpectedKeys
    from stagewise.tools.reference_model import ReferenceModel as ReferenceModel
    from stagewise.tools.tensors import read_tensor as read_tensor
    from stagewise.tools.verify import Verification as Verification
    from stagewise.tools.verify import verify_checkpoint as verify_checkpoint
    from stagewise.tools.verify import verify_steps as verify_steps
else:
    __all__, __getattr__ = lazy_exports(__name__)
