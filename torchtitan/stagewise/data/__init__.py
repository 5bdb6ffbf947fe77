"""Tokenizers, and data loaders whose position does not depend on the parallel layout."""

from torchtitan.stagewise.data.builders import build_dataloader as build_dataloader
from torchtitan.stagewise.data.builders import build_validation_dataloader as build_validation_dataloader
from torchtitan.stagewise.data.builders import prepare_data as prepare_data
from torchtitan.stagewise.data.loader import TrainingLoader as TrainingLoader
from torchtitan.stagewise.data.tokenizer.backends import Tokenizer as Tokenizer
from torchtitan.stagewise.data.tokenizer.loading import build_tokenizer as build_tokenizer
from torchtitan.stagewise.data.tokenizer.token_ids import tokenizer_difference as tokenizer_difference
from torchtitan.stagewise.data.tokenizer.token_ids import tokenizer_record as tokenizer_record
