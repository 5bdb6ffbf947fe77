"""Text that has its own BOS and EOS, and the positions that the previous release saved in it."""

from pathlib import Path

import pytest

from tests.unit.trainer.data.jobs import feed, job, word_tokenizer
from torchtitan.stagewise.data import build_tokenizer

TOKENIZER = "64b9c53aa0b18203"


def stream_cursor(block):
    return {"shards_done": 0, "row": 0, "tokens_used": 20, "text": block, "tokenizer": TOKENIZER}


# What commit 5fff567 saved after four samples, and the four samples that it then gave.
RELEASED = {
    ("{}", "cache"): (
        {"data": "e82ca59670277be7", "cursor": {"per_epoch": 9}},
        [(1, 8, 9, 2, 1), (9, 10, 2, 1, 10), (6, 2, 1, 6, 7), (2, 1, 12, 13, 2)],
    ),
    ("{}", "stream"): (
        {"data": "f7de7c1b0cee6595", "cursor": stream_cursor("aa30b3954c03a48c")},
        [(1, 5, 6, 2, 1), (13, 14, 2, 1, 14), (15, 2, 1, 8, 9), (2, 1, 9, 10, 2)],
    ),
    ("<s>{}</s>", "cache"): (
        {"data": "3d7368fed6280aaf", "cursor": {"per_epoch": 14}},
        [(6, 7, 2, 2, 1), (2, 1, 1, 14, 15), (1, 1, 13, 14, 2), (2, 1, 1, 9, 10)],
    ),
    ("<s>{}</s>", "stream"): (
        {"data": "ac9c64becdd82ea8", "cursor": stream_cursor("94e4df0a5f59801b")},
        [(7, 8, 2, 2, 1), (1, 4, 5, 2, 2), (1, 1, 5, 6, 2), (2, 1, 1, 13, 14)],
    ),
}


@pytest.fixture
def tokenizer(isolated):
    model = word_tokenizer(["<unk>", "<s>", "</s>", *map(str, range(30))])
    model.add_special_tokens(["<s>", "</s>"])
    model.save("tokenizer.json")
    return build_tokenizer(job(assets="tokenizer.json"))


@pytest.mark.parametrize("text", ["0 1", "<s>0 1", "0 1</s>", "<s>0 1</s>\\n"])
@pytest.mark.parametrize("mode", ["cache", "stream"])
def test_a_document_has_one_bos_and_one_eos_whichever_it_brings(text, mode, tokenizer):
    Path("a.jsonl").write_text(f'{{"text": "{text}"}}')
    assert feed(job("a.jsonl", dataset_mode=mode, seq_len=3), tokenizer, ranks=1, samples=2)[0] == [(1, 3, 4, 2)] * 2


@pytest.mark.parametrize(("form", "mode"), RELEASED)
def test_a_run_of_the_release_goes_on_with_the_samples_that_it_would_have_had(form, mode, tokenizer, caplog):
    Path("a.txt").write_text("".join(form.format(f"{n} {n + 1}") + "\n" for n in range(12)))
    position, expected = RELEASED[form, mode]
    state = {"version": 1, "samples": 4, "epoch": 0, "seed": 0, "order": "shuffled", "seq_len": 4, **position}
    config = job("a.txt", dataset_mode=mode, seq_len=4)
    first, state = feed(config, tokenizer, ranks=1, samples=2, state=state | {"tokenizer": TOKENIZER})
    second, _ = feed(config, tokenizer, ranks=1, samples=2, state=state)
    assert (first + second, state["version"]) == (expected, 1)
    assert "changed" not in caplog.text
