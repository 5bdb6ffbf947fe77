"""Models in Hugging Face's format: their configs, and their weights in both directions."""

from torchtitan.stagewise.huggingface.exporting import export_to_hf
from torchtitan.stagewise.huggingface.importing import details_of_hf, import_from_hf, load_hf_weights
from torchtitan.stagewise.models.from_hf_config import model_from_hf

__all__ = ["details_of_hf", "export_to_hf", "import_from_hf", "load_hf_weights", "model_from_hf"]
