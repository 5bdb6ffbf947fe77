"""Looking at, verifying, repairing and converting checkpoints in one process. Each function returns plain data."""

from stagewise.checkpoint.format.builder import build_checkpoint as build_checkpoint
from stagewise.checkpoint.format.index import Role as Role
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint as StoredCheckpoint
from stagewise.checkpoint.format.tensor_bytes import same_bits as same_bits
from stagewise.tools.export_hf import export_folder as export_folder
from stagewise.tools.export_hf import export_pretrained as export_pretrained
from stagewise.tools.export_hf import has_transformers_names as has_transformers_names
from stagewise.tools.export_hf import match_stored_keys as match_stored_keys
from stagewise.tools.paths import open_step as open_step
from stagewise.tools.paths import unused_folder as unused_folder
from stagewise.tools.progress import Meter as Meter
from stagewise.tools.progress import Progress as Progress
from stagewise.tools.reference_model import ExpectedKeys as ExpectedKeys
from stagewise.tools.reference_model import ReferenceModel as ReferenceModel
from stagewise.tools.tensors import read_tensor as read_tensor
