"""Upstream's job config with the keys that Stagewise adds and the defaults that it changes."""

import os
from dataclasses import dataclass, field
from typing import Literal

from torchtitan.config import job_config as upstream

ALL_LINEAR = "all-linear"


@dataclass
class Model(upstream.Model):
    hf_assets_path: str = ""
    """
    A tokenizer file, a folder that holds one, or a Hugging Face model name.
    Left empty, a SentencePiece model is trained on the built-in text and cached.
    """

    added_tokens: list[str] = field(default_factory=list)
    """Strings that the tokenizer gains as one token each, such as "<tool>"."""

    dropout: float = 0.0
    """Dropout on the output of each attention and feed-forward block."""

    random_weights: bool = False
    """Take only the sizes and the tokenizer of the "pretrained" flavor, and start from random weights."""


@dataclass
class Lora:
    rank: int = 0
    """Freeze a model of transformers, and train a LoRA adapter of this rank. 0 trains all weights."""

    alpha: float | None = None
    """The adapter's output is scaled by alpha / rank. Left out, it is twice the rank."""

    dropout: float = 0.0
    """Dropout on the adapter's input."""

    target_modules: list[str] = field(default_factory=lambda: [ALL_LINEAR])
    """The layers that get an adapter, by the ends of their names. "all-linear" is every linear layer but the head."""

    modules_to_save: list[str] = field(default_factory=list)
    """Modules that train in full beside the adapter, and are exported with it."""


@dataclass
class Training(upstream.Training):
    dataset: str = "pydoc"
    """The built-in "pydoc", upstream's "c4", a `datasets` name, or a file, folder or glob."""

    dataset_mode: Literal["auto", "cache", "stream"] = "auto"
    """Tokenize the data once into a cache, or while training. "auto" caches local data and the Hub's chats."""

    shuffle: bool = True
    """Visit the data in a new order in each epoch. The order follows from `debug.seed`."""

    text_column: str = "text"
    """The column or JSON key that holds the text."""

    text_unit: Literal["line", "paragraph", "file"] = "line"
    """What one document of a plain text file is."""

    text_encoding: str = "utf-8"
    """The encoding of data files that have no byte-order mark."""

    text_normalization: Literal["nfc", "none"] = "nfc"
    """With "nfc", a letter and its accent give the same tokens whether a data file stores them joined or apart."""

    pack_conversations: bool = True
    """Put several conversations in one sample, if the model can keep them apart. Off, each is a sample of its own."""

    skip_long_conversations: bool = False
    """Leave out the conversations that are longer than `seq_len`. Off, they are an error. None is ever cut."""

    cache_folder: str = ""
    """Where tokenized data is kept. Left empty, it is "stagewise" in the user's cache folder."""


@dataclass
class Parallelism(upstream.Parallelism):
    pipeline_parallel_split_points: list[str] = field(default_factory=list)
    """The module that starts each stage after the first, such as "layers.4". Left empty, stages are balanced."""

    pipeline_parallel_device_memory_gib: float = 0.0
    """The memory of a device, within which stages are balanced. By default this GPU's, or 80 where there is none."""


@dataclass
class Checkpoint(upstream.Checkpoint):
    interval: int = 500
    """Save every this many steps. 0 turns it off; the last step is saved all the same."""

    keep_latest_k: int = 10
    """How many checkpoints to keep; 0 keeps all. 1 is safe: a step goes only once a newer one is committed."""

    keep_every: int = 0
    """Besides the latest, keep each step that is a multiple of this. 0 turns it off."""

    keep_best: int = 0
    """Besides the latest, keep this many steps with the lowest `keep_best_by`."""

    keep_best_by: Literal["loss", "val_loss"] = "loss"
    """The training loss of the saved step, or its validation loss. A step that was not validated has none."""

    last_save_model_only: bool = False
    """Keep only the weights at the last step. Off, a finished run can be extended."""

    interval_seconds: float = 0.0
    """Also save when this many seconds have passed since the last save. 0 turns it off."""

    local_folder: str = ""
    """A folder on each node's own disk, or in /dev/shm, for snapshots between the saves. Left empty, there are none."""

    local_interval: int = 10
    """Take a snapshot every this many steps. With 0, only saves are written to `local_folder` too."""

    link_frozen: bool = True
    """Hard-link frozen weights to the previous step's file instead of writing them again."""

    allow_mismatch: list[Literal["model", "tokenizer"]] = field(default_factory=list)
    """Load weights although they were trained with other model settings, such as RoPE's, or with other token ids."""

    timeout_seconds: int = 1800
    """How long a rank waits for the others during a save or a load."""


@dataclass
class Comm(upstream.Comm):
    train_timeout_seconds: int = 100
    """A rank or node that freezes is noticed within this time. After the first step, it also limits each collective."""

    join_timeout_seconds: int = 1800
    """How long a node's launcher waits for the other nodes, at the start and for a replacement."""


@dataclass
class Validation(upstream.Validation):
    dataset: str = "pydoc_validation"
    """As `training.dataset`. The default is built-in text that "pydoc" leaves out."""

    local_batch_size: int = 8
    """Left out, it is `training.local_batch_size`."""

    seq_len: int = 2048
    """Left out, it is `training.seq_len`, which is also its limit."""


@dataclass
class JobConfig(upstream.JobConfig):
    model: Model = field(default_factory=Model)
    lora: Lora = field(default_factory=Lora)
    training: Training = field(default_factory=Training)
    parallelism: Parallelism = field(default_factory=Parallelism)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    comm: Comm = field(default_factory=Comm)
    validation: Validation = field(default_factory=Validation)


def run_folder(config: JobConfig) -> str:
    """The folder or URL of the job's checkpoints."""
    folder = config.checkpoint.folder
    return folder if "://" in folder else os.path.join(config.job.dump_folder, folder)
