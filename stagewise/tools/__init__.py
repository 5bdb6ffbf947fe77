"""Looking at, verifying, repairing and converting checkpoints in one process. Each function returns plain data."""

from stagewise.checkpoint.format.builder import build_checkpoint
from stagewise.checkpoint.format.index import Role
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.format.tensor_bytes import same_bits
from stagewise.tools.export_hf import export_folder, export_pretrained, has_transformers_names, match_stored_keys
from stagewise.tools.paths import open_step, unused_folder
from stagewise.tools.progress import Meter, Progress
from stagewise.tools.reference_model import ExpectedKeys, ReferenceModel
from stagewise.tools.tensors import read_tensor

__all__ = [
    "ExpectedKeys",
    "Meter",
    "Progress",
    "ReferenceModel",
    "Role",
    "StoredCheckpoint",
    "build_checkpoint",
    "export_folder",
    "export_pretrained",
    "has_transformers_names",
    "match_stored_keys",
    "open_step",
    "read_tensor",
    "same_bits",
    "unused_folder",
]
