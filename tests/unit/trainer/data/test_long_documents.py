import csv
import json
import multiprocessing
import random
import resource
from pathlib import Path

import numpy as np
import psutil
import pytest
import tokenizers

from tests.unit.trainer.data.jobs import job, sentences, take, write_tiktoken
from torchtitan.stagewise.data import build_dataloader, build_tokenizer
from torchtitan.stagewise.data.tokenizer import segments

CHANCE = random.Random(0)
PROSE = " ".join(sentences(150))
TEXTS = {
    "prose": PROSE,
    "no spaces": "".join(CHANCE.choices(["日本語", "の", "文章", "。", "👩‍🔧", "hello", "12", "sheep"], k=2500)),
    "code": "".join(CHANCE.choices(["def f(x):", "\n", "\n\n", "    ", "\t", " ", "return x", "<s>", "</s>"], k=2000)),
}


def trained_bpe(pre_tokenizer=None, normalizer=None):
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer, model.normalizer = pre_tokenizer, normalizer
    lines = [text[start : start + 40] for text in TEXTS.values() for start in range(0, len(text), 40)]
    options = {"vocab_size": 400, "special_tokens": ["<s>", "</s>"], "show_progress": False, "max_token_length": 16}
    model.train_from_iterator(lines, tokenizers.trainers.BpeTrainer(**options))
    model.save("tokenizer.json")
    return "tokenizer.json"


TOKENIZERS = {
    "sentencepiece": lambda: "",
    "tiktoken": lambda: write_tiktoken("tokenizer.model"),
    "byte level": lambda: trained_bpe(tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "tokens that span words": lambda: trained_bpe(normalizer=tokenizers.normalizers.Prepend("▁")),
}


@pytest.fixture(params=TOKENIZERS)
def any_tokenizer(request, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    monkeypatch.setattr(segments, "_SEGMENT_CHARACTERS", 601)
    return build_tokenizer(job(assets=TOKENIZERS[request.param]()))


def test_a_document_that_is_encoded_in_segments_has_the_tokens_of_the_whole(any_tokenizer):
    texts = [*TEXTS.values(), "short", PROSE[:601], PROSE[:1113], PROSE[:1114]]
    whole = [token for text in texts for token in any_tokenizer.encode(text, add_bos=True, add_eos=True)]
    assert np.concatenate(list(any_tokenizer.encode_documents(texts))).tolist() == whole


@pytest.mark.parametrize("run", ["l", " ", "12", "=-"])
def test_an_endless_run_of_the_same_characters_loses_none(tokenizer, monkeypatch, run):
    monkeypatch.setattr(segments, "_SEGMENT_CHARACTERS", 601)
    (tokens,) = tokenizer.encode_documents([run * 3001])
    assert tokenizer.decode(tokens.tolist()) == run * 3001


def as_line(text):
    Path("a.txt").write_text(text)
    return job("a.txt", shuffle=False)


def as_streamed_record(text):
    Path("a.jsonl").write_text(json.dumps({"text": text}))
    return job("a.jsonl", shuffle=False, dataset_mode="stream")


def as_cell(text):
    with open("a.csv", "w") as file:
        csv.writer(file).writerows([["id", "text"], [1, text]])
    return job("a.csv", shuffle=False, assets=trained_bpe(tokenizers.pre_tokenizers.ByteLevel()))


@pytest.mark.parametrize("write", [as_line, as_streamed_record, as_cell])
def test_memory_does_not_follow_the_length_of_a_document(write, monkeypatch):
    """Encoded whole, these 3 MB take twice the bound or more."""
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    config = write(PROSE * (3_000_000 // len(PROSE)))
    tokenizer = build_tokenizer(config)
    start = tokenizer.encode(PROSE, add_bos=True)

    def read_and_measure():
        before = psutil.Process().memory_info().rss
        assert take(build_dataloader(1, 0, tokenizer, config), 1) == [tuple(start[:16]), tuple(start[16:32])]
        grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
        assert grown < 150e6

    rank = multiprocessing.get_context("fork").Process(target=read_and_measure)
    rank.start()
    rank.join()
    assert rank.exitcode == 0
