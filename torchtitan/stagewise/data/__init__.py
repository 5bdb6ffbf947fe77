"""Tokenizers, and data loaders whose position does not depend on the parallel layout."""

from torchtitan.stagewise.data.builders import build_dataloader, build_validation_dataloader, prepare_data
from torchtitan.stagewise.data.loader import TrainingLoader
from torchtitan.stagewise.data.tokenizer.backends import Tokenizer
from torchtitan.stagewise.data.tokenizer.loading import build_tokenizer, tokenizer_difference, tokenizer_record

__all__ = [
    "Tokenizer",
    "TrainingLoader",
    "build_dataloader",
    "build_tokenizer",
    "build_validation_dataloader",
    "prepare_data",
    "tokenizer_difference",
    "tokenizer_record",
]
