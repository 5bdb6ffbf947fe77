import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
import tokenizers

from stagewise import ConfigError
from tests.unit.trainer.data.jobs import job, take, windows_of, word_tokenizer, write_shards, write_tiktoken
from torchtitan.stagewise.data import build_dataloader, build_tokenizer


def open_tokenizer(path):
    return build_tokenizer(job(assets=path))


@pytest.mark.parametrize("text", ["def f(x):\n\treturn  x\n", "Größe 日本語 مرحبا 👩‍🔧 ℃", "  two spaces "])
def test_the_built_in_tokenizer_gives_back_any_text(text, tokenizer):
    assert tokenizer.decode(tokenizer.encode(text, add_bos=True, add_eos=True)) == text


def test_the_built_in_tokenizer_fits_the_debug_model_and_has_learnt_english(tokenizer):
    assert (tokenizer.get_vocab_size(), tokenizer.bos_id, tokenizer.eos_id) == (2048, 1, 2)
    assert len(tokenizer.encode("the value of the expression")) == 5


def test_the_built_in_tokenizer_is_trained_silently_and_always_the_same(tokenizer, cache_home, capfd):
    again = build_tokenizer(job(cache_folder="other"))
    assert tokenizer.files[0].is_relative_to(cache_home / "stagewise")
    assert again.files[0].is_relative_to(Path("other").absolute())
    assert again.files[0].read_bytes() == tokenizer.files[0].read_bytes()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["tokenizer.model", "tokenizer.json", "mön modèle [1]"])
def test_formats_are_told_apart_by_content_not_by_name(name, tokenizer):
    shutil.copy(tokenizer.files[0], name)
    assert open_tokenizer(name).encode("hello") == sentencepiece.SentencePieceProcessor(name).encode("hello")
    assert open_tokenizer(name).fingerprint == tokenizer.fingerprint
    write_tiktoken(name)
    assert open_tokenizer(name).encode("hello") == [259]
    word_tokenizer().save(name)
    assert open_tokenizer(name).encode("hello") == [3]
    assert open_tokenizer(name).fingerprint != tokenizer.fingerprint


def test_a_tiktoken_file_gets_llama_3s_special_tokens_and_word_splitting():
    path = Path(write_tiktoken("tokenizer.model"))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    tokenizer = open_tokenizer(".")
    assert tokenizer.get_vocab_size() == 263 + 256
    assert tokenizer.encode("hello1234", add_bos=True, add_eos=True) == [263, 259, 261, ord("4"), 264]
    assert tokenizer.decode(tokenizer.encode("日本 <|end_of_text|>", add_eos=True)) == "日本 <|end_of_text|>"


def test_a_tokenizer_json_neither_cuts_nor_pads_nor_adds_a_second_bos():
    model = word_tokenizer()
    model.enable_truncation(3)
    model.enable_padding(length=9)
    model.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    model.save("tokenizer.json")
    (tokens,) = open_tokenizer(".").encode_documents(["hello world " * 2, "world"])
    assert tokens.tolist() == [1, 3, 4, 3, 4, 2, 1, 4, 2]


@pytest.mark.parametrize(
    ("settings", "ids"),
    [
        ({"bos_token": None, "eos_token": {"content": "world"}}, (None, 4)),
        ({"bos_token": "</s>", "eos_token": "</s>"}, (2, 2)),
        ({"eos_token": "<new>"}, (1, 5)),
    ],
)
def test_the_special_tokens_are_those_that_the_folder_declares(settings, ids, tmp_path):
    word_tokenizer().save("tokenizer.json")
    Path("tokenizer_config.json").write_text(json.dumps(settings))
    Path("model.safetensors").touch()
    tokenizer = open_tokenizer(".")
    assert (tokenizer.bos_id, tokenizer.eos_id) == ids
    assert tokenizer.get_vocab_size() == max(5, ids[1] + 1)
    assert tokenizer.files == [tmp_path / "tokenizer.json", tmp_path / "tokenizer_config.json"]


def test_a_vocabulary_with_its_merges_is_read():
    Path("vocab.json").write_text(json.dumps({"a": 0, "b": 1, "Ġ": 2, "ab": 3, "<|endoftext|>": 4}))
    Path("merges.txt").write_text("#version: 0.2\na b\n")
    assert open_tokenizer(".").encode("ab a", add_eos=True) == [3, 2, 0, 4]


def test_token_ids_above_65535_survive_the_cache():
    word_tokenizer(["<unk>", *map(str, range(70_000)), "Sentence", "</s>"]).save("tokenizer.json")
    tokenizer, texts = open_tokenizer("."), write_shards("data")
    seen = take(build_dataloader(1, 0, tokenizer, job("data", shuffle=False)), 1)
    assert seen == windows_of(texts, tokenizer)[:2]
    assert seen[0][0] == 70_001


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is not a SentencePiece model"),
        (b"<html>Access denied</html>", "is not a SentencePiece model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b'{"hidden_size": 8}', "starts like a Hugging Face tokenizer"),
        (b"IQ== 0\nIg== 1\n", "starts like a tiktoken file.*some tokens are missing"),
        (b"\n\x0e\n\x05<un", "starts like a SentencePiece model"),
    ],
)
def test_a_file_that_is_no_tokenizer_is_refused_by_name_and_cause(content, cause):
    Path("tokenizer.model").write_bytes(content)
    with pytest.raises(ConfigError, match=f"tokenizer.model.*{cause}"):
        open_tokenizer("tokenizer.model")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("./assets/hf/Llama-3.1-8B", "Llama-3.1-8B does not exist. Set --model.hf_assets_path"),
        ("assets/tokenizer.model", "tokenizer.model does not exist"),
        ("./tests/assets/tokenizer", 'torchtitan checkout.*--model.hf_assets_path ""'),
        ("./test/assets/test_tiktoken.model", 'torchtitan checkout.*--model.hf_assets_path ""'),
        (".", "holds no tokenizer.json or tokenizer.model; it holds nothing"),
    ],
)
def test_a_tokenizer_that_is_not_there_is_named_with_the_flag_to_use(path, message):
    with pytest.raises(ConfigError, match=message):
        open_tokenizer(path)
