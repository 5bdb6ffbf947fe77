import datasets
import pytest

from stagewise import ConfigError
from tests.unit.trainer.data.jobs import job, samples_in, take, windows_of, write_shards
from torchtitan.stagewise.data import build_validation_dataloader
from torchtitan.stagewise.data.builtin_text import CORPORA


@pytest.fixture(params=["cached", "streamed"])
def config(request, isolated, register):
    config = job()
    config.validation.dataset, config.validation.seq_len, config.validation.local_batch_size = "held_out", 9, 4
    if request.param == "streamed":
        register("held_out", lambda path: datasets.load_dataset(path, split="train", streaming=True), path="held_out")
    return config


@pytest.fixture
def epoch(tokenizer):
    return windows_of(write_shards("held_out"), tokenizer, seq_len=9)


def test_every_rank_gets_as_many_full_batches_and_no_sample_comes_twice(config, tokenizer, epoch):
    assert len(epoch) % 12
    loaders = [build_validation_dataloader(3, rank, tokenizer, config, infinite=False) for rank in range(3)]
    seen = [sample for batches in zip(*loaders, strict=True) for sample in samples_in(batches)]
    assert seen == epoch[: len(epoch) // 12 * 12]


def test_each_validation_starts_again_at_the_first_sample(config, tokenizer, epoch):
    config.validation.dataloader.num_workers = 1
    loader = build_validation_dataloader(1, 0, tokenizer, config, infinite=True)
    assert take(loader, 3) == take(loader, 3) == epoch[:12]


def test_an_infinite_loader_goes_round(config, tokenizer, epoch):
    assert take(build_validation_dataloader(1, 0, tokenizer, config, infinite=True), len(epoch)) == epoch * 4


def test_too_little_data_for_one_round_is_refused_on_every_rank(config, tokenizer, epoch):
    for rank in (0, 63):
        with pytest.raises(ConfigError, match="too small for one validation batch of 256 samples"):
            build_validation_dataloader(64, rank, tokenizer, config, infinite=False)


def test_the_built_in_validation_text_is_not_in_the_training_text():
    training = "".join(CORPORA["pydoc"]())
    lines = [line.strip() for text in CORPORA["pydoc_validation"]() for line in text.splitlines()]
    prose = [line for line in lines if len(line) > 60 and line[0].isalpha()]
    assert len(prose) > 100
    assert not [line for line in prose if line in training]
