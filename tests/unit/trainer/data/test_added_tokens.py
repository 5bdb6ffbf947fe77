import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from stagewise import ConfigError
from tests.unit.trainer.data.chats import TEMPLATES, chat_job, loader_of, save_tokenizer, turns, write_records
from tests.unit.trainer.data.jobs import job, take, write_tiktoken
from torchtitan.stagewise.data import build_tokenizer, prepare_data


def adding(config, *tokens):
    config.model.added_tokens = list(tokens)
    return config


def test_added_tokens_follow_the_vocabulary_in_text_and_in_conversations():
    save_tokenizer("model", {"default": TEMPLATES["brackets"], "tool_use": TEMPLATES["headers"]})
    Path("a.txt").write_text("a<tool>é b")
    write_records([{"messages": turns("é b", "<tool>")}])
    assert len(take(loader_of(chat_job("a.txt", seq_len=5)), 1)[0]) == 6  # The cache now holds the old tokens.
    text, chat = (
        adding(each, "<tool>", "<close>", "é b") for each in (chat_job("a.txt", seq_len=4), chat_job(seq_len=7))
    )
    assert take(loader_of(text), 1) == [(256, 97, 264, 265, 257)]
    assert next(iter(loader_of(chat)))[0]["input"].tolist() == [[256, 91, 265, 93, 32, 264, 257]]
    assert build_tokenizer(chat).get_vocab_size() == 266


def test_the_files_of_a_grown_tokenizer_give_transformers_the_same_ids(tokenizer):
    grown = build_tokenizer(adding(job(), "<tool>"))
    Path("copy").mkdir()
    for file in grown.files:
        shutil.copy(file, "copy")
    theirs = AutoTokenizer.from_pretrained("copy")
    assert grown.encode("the value<tool>") == theirs.encode("the value<tool>", add_special_tokens=False)
    assert grown.encode("the value<tool>", True, True) == [1, *tokenizer.encode("the value"), 2048, 2]


@pytest.mark.parametrize(("tokens", "cause"), [(["<a>", "<a>"], "'<a>', twice"), ([" "], "which is blank")])
def test_a_blank_or_repeated_token_is_refused(tokens, cause):
    with pytest.raises(ConfigError, match=cause):
        build_tokenizer(adding(job(), *tokens))


def test_a_tokenizer_that_transformers_cannot_open_gains_none():
    with pytest.raises(ConfigError, match=r"added_tokens need a tokenizer that transformers opens.*tokenizer\.json"):
        build_tokenizer(adding(job(assets=write_tiktoken("bytes.model")), "<tool>"))


def test_a_custom_tokenizer_gains_none(tokenizer):
    class Custom:
        get_vocab_size = tokenizer.get_vocab_size

    with pytest.raises(ConfigError, match="cannot change the TrainSpec's own tokenizer"):
        prepare_data(adding(job(), "<tool>"), 4096, Custom())
