"""A tokenizer is another one if it gives a text other ids. The oracle is `tokenizers` itself, on a real vocabulary."""

import json
import shutil

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from torchtitan.stagewise.config import JobConfig
from torchtitan.stagewise.convert.assets import tokenizer_details
from torchtitan.stagewise.data import build_tokenizer, tokenizer_record
from torchtitan.stagewise.state.initial_load import token_difference

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def opened(location):
    config = JobConfig()
    config.model.hf_assets_path = str(location)
    return build_tokenizer(config)


def recorded(tokenizer):
    return json.loads(json.dumps(tokenizer_record(tokenizer)))


def difference(origin, tokenizer):
    return token_difference(origin, {"tokenizer_fingerprint": tokenizer.fingerprint}, tokenizer)


@pytest.fixture(scope="module")
def original():
    return hf_hub_download(MODEL, "tokenizer.json")


@pytest.fixture(scope="module")
def origin(original):
    return recorded(opened(original))


def edited(original, folder, edit):
    with open(original, encoding="utf-8") as file:
        definition = json.load(file)
    edit(definition)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return opened(folder)


def swap_two_rare_tokens(definition):
    vocabulary = definition["model"]["vocab"]
    one, other = list(vocabulary)[-2:]
    vocabulary[one], vocabulary[other] = vocabulary[other], vocabulary[one]


def rename_a_spare_token(definition):
    spare = definition["added_tokens"][-1]
    definition["model"]["vocab"]["<tool>"] = definition["model"]["vocab"].pop(spare["content"])
    spare["content"] = "<tool>"


@pytest.mark.parametrize(
    "edit",
    [
        swap_two_rare_tokens,
        lambda definition: definition.update(normalizer={"type": "Lowercase"}),
        lambda definition: definition["model"].update(merges=definition["model"]["merges"][:-500]),
    ],
    ids=["two ids swapped", "lower case", "merges cut short"],
)
def test_other_ids_are_a_difference(original, origin, tmp_path, edit):
    assert difference(origin, edited(original, tmp_path, edit))


def test_another_spelling_of_the_file_and_a_renamed_spare_token_are_none(original, origin, tmp_path):
    assert difference(origin, edited(original, tmp_path, rename_a_spare_token)) is None


def test_tokens_may_be_added_but_then_neither_dropped_nor_moved(original, origin, tmp_path):
    def with_tokens(*tokens):
        tokenizer = Tokenizer.from_file(original)
        tokenizer.add_tokens(list(tokens))
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        return opened(tmp_path)

    extended = with_tokens("<tool>", "quick brown")
    assert difference(origin, extended) is None
    later = recorded(extended)
    assert "<tool>" in difference(later, opened(original))
    assert "<tool>" in difference(later, with_tokens("quick brown", "<tool>"))


def test_a_tokenizer_of_another_format_is_judged_by_its_ids(origin):
    built_in = opened("")
    assert difference(origin, built_in) and difference(recorded(built_in), built_in) is None


def test_a_tokenizer_at_a_url_is_compared_too(original, tmp_path):
    changed = edited(original, tmp_path, swap_two_rare_tokens)
    origin = tokenizer_details(tmp_path.as_uri())
    assert difference(origin, opened(original)) and difference(origin, changed) is None


def test_a_checkpoint_that_names_only_its_files_is_judged_by_them_while_they_last(original, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    old.mkdir(), new.mkdir()
    shutil.copy(original, old)
    origin = recorded(opened(old))
    del origin["tokenizer_ids"]
    renamed = edited(original, new, rename_a_spare_token)
    assert difference(origin, renamed) is None and difference(origin, opened(""))
    shutil.rmtree(old)
    assert "old/tokenizer.json" in difference(origin, renamed)
