"""Models in Hugging Face's format: pretrained weights in and out of stages, safetensors files, and the Hub."""

from typing import TYPE_CHECKING

from stagewise._exports import lazy_exports
from stagewise.checkpoint.save.transformers_record import GENERATION_FILE as GENERATION_FILE
from stagewise.checkpoint.save.transformers_record import TOKENIZER_FILES as TOKENIZER_FILES
from stagewise.checkpoint.save.transformers_record import VOCABULARY_FILES as VOCABULARY_FILES
from stagewise.checkpoint.save.transformers_record import read_tokenizer_files as read_tokenizer_files
from stagewise.huggingface.folder_writer import SHARD_BYTES as SHARD_BYTES
from stagewise.huggingface.folder_writer import Written as Written
from stagewise.huggingface.folder_writer import main_dtype as main_dtype
from stagewise.huggingface.folder_writer import write_model_folder as write_model_folder
from stagewise.huggingface.hub import cached_hub_folder as cached_hub_folder
from stagewise.huggingface.hub import could_be_hub_name as could_be_hub_name
from stagewise.huggingface.hub import download_from_hub as download_from_hub
from stagewise.huggingface.hub import hub_errors as hub_errors
from stagewise.huggingface.hub import is_hub_name as is_hub_name
from stagewise.huggingface.hub import model_folder as model_folder
from stagewise.huggingface.hub import model_folder_on_all_ranks as model_folder_on_all_ranks
from stagewise.huggingface.hub import repository_facts as repository_facts
from stagewise.huggingface.local_shards import LocalWeight as LocalWeight
from stagewise.huggingface.local_shards import local_weights as local_weights
from stagewise.huggingface.model_config import CONFIG_FILE as CONFIG_FILE
from stagewise.huggingface.model_config import ModelConfig as ModelConfig
from stagewise.huggingface.model_config import read_json as read_json
from stagewise.huggingface.model_config import read_model_config as read_model_config
from stagewise.huggingface.model_config import readable_by_transformers_4 as readable_by_transformers_4
from stagewise.huggingface.safetensors_files import SafetensorsFolder as SafetensorsFolder
from stagewise.huggingface.safetensors_files import TensorInfo as TensorInfo

if TYPE_CHECKING:  # These need transformers, and `stagewise verify` must not wait for it.
    from stagewise.huggingface.building import build_on_meta as build_on_meta
    from stagewise.huggingface.loading import PretrainedReport as PretrainedReport
    from stagewise.huggingface.loading import load_pretrained as load_pretrained
    from stagewise.huggingface.saving import save_pretrained as save_pretrained
else:
    __all__, __getattr__ = lazy_exports(__name__)
