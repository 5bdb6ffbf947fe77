import logging
import pickle
from itertools import islice
from pathlib import Path

import datasets
import pytest
import torch
from torchtitan.hf_datasets.text_datasets import build_text_dataloader

from stagewise import ConfigError, UnsupportedCheckpointError
from tests.unit.trainer.data.jobs import (
    feed,
    job,
    samples_in,
    sentences,
    take,
    tokens_of,
    windows_of,
    write_shards,
    write_tiktoken,
)
from torchtitan.stagewise.data import build_dataloader, build_tokenizer, streamed_samples

both_modes = pytest.mark.parametrize("mode", ["cache", "stream"])


@pytest.fixture(autouse=True)
def texts(isolated, monkeypatch):
    monkeypatch.setattr(streamed_samples, "_BLOCK_ROWS", 8)  # Several blocks in each shard.
    return write_shards("data")


def warnings_in(caplog):
    return "\n".join(record.message for record in caplog.records if record.levelno == logging.WARNING)


@both_modes
def test_labels_are_the_inputs_one_token_later(mode, tokenizer, texts):
    inputs, labels = next(iter(build_dataloader(1, 0, tokenizer, job("data", dataset_mode=mode, shuffle=False))))
    expected = torch.tensor(tokens_of(texts, tokenizer)[:32]).view(2, 16)
    torch.testing.assert_close(inputs, {"input": expected[:, :-1]})
    torch.testing.assert_close(labels, expected[:, 1:])
    assert inputs["input"].is_contiguous()
    assert labels.is_contiguous()


@both_modes
def test_without_shuffling_every_epoch_is_the_text_in_order(mode, tokenizer, texts):
    epoch = windows_of(texts, tokenizer)
    seen, _ = feed(job("data", dataset_mode=mode, shuffle=False), tokenizer, ranks=1, samples=2 * len(epoch))
    assert seen == epoch * 2


def test_without_shuffling_one_rank_sees_what_upstream_gives_it(tokenizer, texts, register):
    register("mine", lambda path: datasets.Dataset.from_dict({"text": texts}))
    config = job("mine", shuffle=False)
    assert take(build_dataloader(1, 0, tokenizer, config), 20) == take(
        build_text_dataloader(1, 0, tokenizer, config), 20
    )


def test_each_shuffled_epoch_holds_every_sample_once_in_a_new_order(tokenizer, texts):
    epoch = windows_of(texts, tokenizer)
    seen, _ = feed(job("data"), tokenizer, ranks=3, samples=3 * len(epoch))
    first, second = seen[: len(epoch)], seen[len(epoch) : 2 * len(epoch)]
    assert sorted(first) == sorted(second) == sorted(epoch)
    assert epoch != first != second


def test_each_shuffled_epoch_of_a_stream_holds_every_document_once_in_a_new_order(tokenizer, texts):
    total = len(tokens_of(texts, tokenizer))
    config = job("data", dataset_mode="stream", seq_len=total - 1)
    epochs = take(build_dataloader(1, 0, tokenizer, config), 1)
    first, second = ([text.strip() + "." for text in tokenizer.decode(epoch).split(".")[:-1]] for epoch in epochs)
    assert sorted(first) == sorted(second) == sorted(texts)
    assert texts != first != second


@both_modes
def test_every_step_sees_the_same_samples_through_any_chain_of_layouts(mode, tokenizer):
    expected, final = feed(job("data", dataset_mode=mode), tokenizer, ranks=1, samples=6 * 36)
    assert final["epoch"] >= 2
    seen, state = [], None
    for ranks, batch_size in [(2, 3), (4, 1), (1, 12), (3, 2), (2, 1), (3, 4)]:
        config = job("data", dataset_mode=mode, local_batch_size=batch_size)
        samples, state = feed(config, tokenizer, ranks=ranks, samples=36, state=state)
        seen += samples
    assert seen == expected
    assert state == final


@both_modes
@pytest.mark.parametrize("shuffle", [True, False])
def test_a_resume_is_exact_after_every_single_sample(mode, shuffle, tokenizer):
    config = job("data", dataset_mode=mode, shuffle=shuffle, local_batch_size=1, seq_len=60)
    loader, resumed = (build_dataloader(1, 0, tokenizer, config) for _ in range(2))
    history = [(samples_in([batch])[0], loader.state_dict()) for batch in islice(loader, 30)]
    assert history[-1][1]["epoch"] >= 1
    for index, (_, state) in enumerate(history[:-2]):
        resumed.load_state_dict(state)
        assert take(resumed, 2) == [sample for sample, _ in history[index + 1 : index + 3]]


@both_modes
def test_batches_read_ahead_do_not_count_as_handed_out(mode, tokenizer):
    config = job("data", dataset_mode=mode)
    expected, _ = feed(config, tokenizer, ranks=1, samples=20)
    config.training.dataloader.num_workers, config.training.dataloader.prefetch_factor = 2, 4
    before, state = feed(config, tokenizer, ranks=1, samples=6)
    after, _ = feed(config, tokenizer, ranks=1, samples=14, state=state)
    assert (before + after, state["samples"]) == (expected, 6)


@both_modes
def test_a_state_loaded_during_iteration_takes_effect_at_the_next_batch(mode, tokenizer):
    loader = build_dataloader(1, 0, tokenizer, job("data", dataset_mode=mode))
    start, batches = loader.state_dict(), iter(loader)
    first = take(batches, 3)
    loader.load_state_dict(start)
    assert take(batches, 3) == first


@both_modes
def test_the_state_is_small_and_keeps_its_keys(mode, tokenizer):
    config = job("data", dataset_mode=mode)
    fresh, (_, later) = (
        build_dataloader(1, 0, tokenizer, config).state_dict(),
        feed(config, tokenizer, ranks=1, samples=90),
    )
    assert (list(fresh), list(fresh["cursor"])) == (list(later), list(later["cursor"]))
    assert {type(value) for value in [*later.values(), *later["cursor"].values()]} <= {int, str, dict}
    assert len(repr(later)) < 400


@both_modes
def test_resuming_far_in_does_not_tokenize_from_the_start(mode, tokenizer, texts, monkeypatch):
    config = job("data", dataset_mode=mode, shuffle=False)
    _, state = feed(config, tokenizer, ranks=1, samples=len(windows_of(texts[:52], tokenizer)))
    tokenized, encode = [], tokenizer.encode_documents

    def record_and_encode(texts):
        texts = list(texts)
        tokenized.extend(texts)
        return encode(texts)

    monkeypatch.setattr(tokenizer, "encode_documents", record_and_encode)
    feed(config, tokenizer, ranks=1, samples=2, state=state)
    assert tokenized == ([] if mode == "cache" else texts[48:56])


@both_modes
def test_skip_to_lands_where_reading_would(mode, tokenizer):
    config = job("data", dataset_mode=mode)
    seen, _ = feed(config, tokenizer, ranks=1, samples=110)
    loader = build_dataloader(2, 1, tokenizer, config)
    loader.skip_to(101)
    assert take(loader, 1) == seen[103:105]


def test_skip_to_takes_no_time_in_cached_data(tokenizer, texts):
    epoch, loader = windows_of(texts, tokenizer), build_dataloader(1, 0, tokenizer, job("data", shuffle=False))
    loader.skip_to(10**12 * len(epoch) + 5)
    assert take(loader, 1) == epoch[5:7]


def test_the_seed_sets_the_order_and_no_seed_is_the_same_on_all_ranks(tokenizer):
    unseeded, zero, one = (feed(job("data", seed=seed), tokenizer, ranks=2, samples=20)[0] for seed in (None, 0, 1))
    assert unseeded == zero != one


@both_modes
@pytest.mark.parametrize("change", [{"seed": 2}, {"seed": 1, "shuffle": False}])
def test_a_resume_keeps_the_saved_order_and_says_so(mode, change, tokenizer, caplog):
    expected, _ = feed(job("data", dataset_mode=mode, seed=1), tokenizer, ranks=1, samples=20)
    _, state = feed(job("data", dataset_mode=mode, seed=1), tokenizer, ranks=1, samples=10)
    assert (
        feed(job("data", dataset_mode=mode, **change), tokenizer, ranks=1, samples=10, state=state)[0] == expected[10:]
    )
    assert "keeps its saved order (shuffled, seed 1)" in warnings_in(caplog)


@both_modes
def test_data_that_was_moved_and_saved_again_is_the_same_data(mode, tokenizer, caplog):
    expected, _ = feed(job("data", dataset_mode=mode), tokenizer, ranks=1, samples=20)
    _, state = feed(job("data", dataset_mode=mode), tokenizer, ranks=1, samples=10)
    for file in Path("data").rename("moved").iterdir():
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert feed(job("moved", dataset_mode=mode), tokenizer, ranks=1, samples=10, state=state)[0] == expected[10:]
    assert not warnings_in(caplog)


@both_modes
def test_a_resume_on_other_data_is_refused(mode, tokenizer):
    _, state = feed(job("data", dataset_mode=mode), tokenizer, ranks=1, samples=10)
    Path("new.txt").write_text("\n".join(sentences(9, start=500)))
    with pytest.raises(ConfigError, match=r"data changed since.*new.txt.*exclude_from_loading dataloader"):
        feed(job("new.txt", dataset_mode=mode), tokenizer, ranks=1, samples=4, state=state)


@both_modes
@pytest.mark.parametrize("edit", [lambda text: text.replace("sheep", "goats"), lambda text: text.splitlines()[0]])
def test_a_shard_that_was_edited_to_the_same_size_or_cut_short_is_noticed(mode, edit, tokenizer, texts):
    config = job("data", dataset_mode=mode, shuffle=False)
    _, state = feed(config, tokenizer, ranks=1, samples=len(windows_of(texts[:32], tokenizer)))
    shard = Path("data/part-1.jsonl")
    shard.write_text(edit(shard.read_text()))
    with pytest.raises(ConfigError, match="The data changed since the checkpoint"):
        feed(config, tokenizer, ranks=1, samples=2, state=state)


def test_with_another_seq_len_cached_data_goes_on_at_the_same_place_in_the_text(tokenizer, texts, caplog):
    _, state = feed(job("data", shuffle=False), tokenizer, ranks=1, samples=20)
    seen, _ = feed(job("data", shuffle=False, seq_len=7), tokenizer, ranks=1, samples=2, state=state)
    assert seen == windows_of(texts, tokenizer, seq_len=7)[40:42]
    assert warnings_in(caplog).startswith("training.seq_len (from 15 to 7) changed since the checkpoint. The text is")


def test_with_another_seq_len_a_stream_goes_on_at_the_next_token(tokenizer, texts, caplog):
    _, state = feed(job("data", dataset_mode="stream", shuffle=False), tokenizer, ranks=1, samples=20)
    config = job("data", dataset_mode="stream", shuffle=False, seq_len=10)
    seen, _ = feed(config, tokenizer, ranks=1, samples=2, state=state)
    assert [*seen[0], *seen[1]] == tokens_of(texts, tokenizer)[320:342]
    assert "training.seq_len (from 15 to 10) changed" in warnings_in(caplog)


@pytest.mark.parametrize(("mode", "nearby"), [("cache", range(29, 33)), ("stream", [28])])
def test_with_another_tokenizer_reading_goes_on_nearby_and_says_so(mode, nearby, tokenizer, texts, caplog):
    config = job("data", dataset_mode=mode, shuffle=False)
    _, state = feed(config, tokenizer, ranks=1, samples=len(windows_of(texts[:31], tokenizer)))
    other = build_tokenizer(job(assets=write_tiktoken("bytes.model")))
    seen, _ = feed(config, other, ranks=1, samples=4, state=state)
    text = other.decode([token for sample in seen for token in sample])
    assert int(text.partition("Sentence ")[2].split()[0]) in nearby
    assert "The tokenizer changed since the checkpoint." in warnings_in(caplog)


def test_upstreams_pickled_position_is_never_opened(tokenizer, caplog):
    class LeavesATrace:
        def __reduce__(self):
            return Path.touch, (Path("unpickled"),)

    loader = build_dataloader(1, 0, tokenizer, job("data"))
    loader.load_state_dict({"dp_rank_0": pickle.dumps(LeavesATrace()), "world_size": 1})
    assert not Path("unpickled").exists()
    assert loader.state_dict()["samples"] == 0
    assert "upstream torchtitan's" in warnings_in(caplog)


def test_a_position_from_a_later_release_is_refused(tokenizer):
    loader = build_dataloader(1, 0, tokenizer, job("data"))
    with pytest.raises(UnsupportedCheckpointError, match="version 3"):
        loader.load_state_dict(loader.state_dict() | {"version": 3})


@both_modes
def test_a_corpus_smaller_than_a_batch_is_repeated(mode, tokenizer, caplog):
    Path("tiny.txt").write_text(sentences(1, start=900)[0])
    seen, _ = feed(job("tiny.txt", dataset_mode=mode), tokenizer, ranks=2, samples=8)
    assert seen == windows_of(sentences(1, start=900), tokenizer) * 8
    assert mode == "stream" or "holds only 1 samples and a step takes 4" in warnings_in(caplog)


@both_modes
def test_a_corpus_smaller_than_a_sample_is_refused(mode, tokenizer):
    Path("tiny.txt").write_text("the")
    with pytest.raises(ConfigError, match=r"tiny.txt holds 3 tokens, and one sample of seq_len 15 takes 16"):
        take(build_dataloader(1, 0, tokenizer, job("tiny.txt", dataset_mode=mode)), 1)
