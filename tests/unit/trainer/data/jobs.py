"""Small jobs, corpora and tokenizer files, and a view of what a job's ranks are fed."""

import base64
import json
from itertools import islice
from pathlib import Path

import tokenizers
import torch

from torchtitan.stagewise.config.schema import JobConfig, Training
from torchtitan.stagewise.data import build_dataloader


def job(dataset="pydoc", *, seed=0, assets="", **training):
    config = JobConfig(training=Training(dataset=str(dataset), **{"seq_len": 15, "local_batch_size": 2, **training}))
    config.debug.seed = seed
    config.model.hf_assets_path = str(assets)
    return config


def sentences(count, start=0):
    return [f"Sentence {number} counts {number * 7919} sheep." for number in range(start, start + count)]


def write_shards(folder, shards=3, rows=20):
    """Write JSON Lines files, and return all their texts in order."""
    Path(folder).mkdir(exist_ok=True)
    for shard in range(shards):
        lines = (json.dumps({"text": text}) + "\n" for text in sentences(rows, shard * rows))
        Path(folder, f"part-{shard}.jsonl").write_text("".join(lines))
    return sentences(shards * rows)


def tokens_of(texts, tokenizer):
    return [token for text in texts for token in tokenizer.encode(text, add_bos=True, add_eos=True)]


def windows_of(texts, tokenizer, seq_len=15):
    """The samples of one epoch in stored order, worked out without the loader."""
    tokens, size = tokens_of(texts, tokenizer), seq_len + 1
    return [tuple(tokens[start : start + size]) for start in range(0, len(tokens) - seq_len, size)]


def samples_in(batches):
    return [tuple(row) for inputs, labels in batches for row in torch.cat([inputs["input"][:, :1], labels], 1).tolist()]


def take(loader, batches):
    return samples_in(islice(loader, batches))


def feed(config, tokenizer, *, ranks, samples, state=None):
    """Run every rank's loader. Return what all were given, round by round, and the one state they then report."""
    loaders = [build_dataloader(ranks, rank, tokenizer, config) for rank in range(ranks)]
    for loader in loaders:
        loader.load_state_dict(state or {})
    rounds = islice(zip(*loaders, strict=True), samples // (ranks * config.training.local_batch_size))
    seen = [sample for batches in rounds for sample in samples_in(batches)]
    (saved,) = {json.dumps(loader.state_dict()) for loader in loaders}
    return seen, json.loads(saved)


def write_tiktoken(path, merges=(b"he", b"ll", b"hell", b"hello", b"12", b"123", b"1234")):
    tokens = [bytes([byte]) for byte in range(256)] + list(merges)
    Path(path).write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens)))
    return path


def word_tokenizer(words=("<unk>", "<s>", "</s>", "hello", "world")):
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, words[0]))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return model
