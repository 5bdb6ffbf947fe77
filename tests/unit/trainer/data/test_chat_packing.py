"""Packed conversations are whole, see only themselves, and come in one order under any layout."""

import json
import logging
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
import transformers

from stagewise import ConfigError
from tests.unit.trainer.data.chats import (
    TEMPLATES,
    chat_job,
    first_rows,
    loader_of,
    marked,
    save_tokenizer,
    turns,
    write_records,
)
from torchtitan.stagewise.data import build_tokenizer, build_validation_dataloader, prepare_data, streamed_samples
from torchtitan.stagewise.data.chat import cached_chats

both_modes = pytest.mark.parametrize("mode", ["cache", "stream"])
CHATS = [turns(str(number), "x" * (1 + number * 7 % 19)) for number in range(30)]
RENDERED = [f"[{question['content']}]{{ {answer['content']}</s>}}" for question, answer in CHATS]

SIZES = {"vocab_size": 264, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
LLAMA_LIKE = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16}
PACKED = {
    "llama": LLAMA_LIKE,
    "gemma2": LLAMA_LIKE | {"sliding_window": 8},
    "mixtral": LLAMA_LIKE | {"num_local_experts": 4},
    "gpt2": {},
    "llama4_text": LLAMA_LIKE | {"attention_chunk_size": 8, "intermediate_size_mlp": 48, "num_local_experts": 2},
}
NOT_PACKED = {
    "bloom": {},  # It takes no positions.
    "lfm2": LLAMA_LIKE | {"layer_types": ["conv", "full_attention"]},
    "mamba": {},
    "roberta": {"is_decoder": True, "intermediate_size": 48},  # Its positions do not start at 0.
}


def save_config(model_type):
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **(PACKED | NOT_PACKED)[model_type])
    config.save_pretrained("model")
    return config


@pytest.fixture(autouse=True)
def tokenizer(isolated, monkeypatch):
    monkeypatch.setattr(streamed_samples, "_BLOCK_ROWS", 8)
    monkeypatch.setattr(cached_chats, "_PACKED_TOGETHER", 16)
    write_records({"messages": messages} for messages in CHATS)
    save_config("llama")
    return save_tokenizer("model", TEMPLATES["brackets"])


def packed_job(**training):
    return chat_job(packed=True, **{"seq_len": 48, **training})


def conversations_in(batches):
    rows = [marked(*row) for inputs, labels in batches for row in zip(inputs["input"], labels, strict=True)]
    return [conversation for row in rows for conversation in row.split("<s>")[1:]]


def epochs_of(loader, count):
    epochs = [[] for _ in range(count)]
    for batch in loader:
        if (epoch := loader.state_dict()["epoch"]) == count:
            break
        epochs[epoch].append(batch)
    return epochs


def test_a_packed_row_has_shifted_labels_and_positions_that_restart():
    write_records([{"messages": turns("q", "a")}, {"messages": turns("r", "bc")}])
    inputs, labels = next(iter(loader_of(packed_job(seq_len=18))))
    x = -100
    expected = {
        "input": [256, 91, 113, 93, 32, 97, 257, 256, 91, 114, 93, 32, 98, 99, 257, 0, 0, 0],
        "positions": [0, 1, 2, 3, 4, 5, 6, 0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2],
        "labels": [x, x, x, 32, 97, 257, x, x, x, x, 32, 98, 99, 257, x, x, x, x],
    }
    torch.testing.assert_close(inputs | {"labels": labels}, {key: torch.tensor([row]) for key, row in expected.items()})


@pytest.mark.parametrize("model_type", [*PACKED, *NOT_PACKED])
def test_the_loss_and_gradients_are_those_of_each_conversation_alone(model_type, tokenizer):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(save_config(model_type)).eval()
    write_records({"messages": messages} for messages in CHATS[:6])
    (batches,) = epochs_of(loader_of(packed_job()), 1)
    assert len(batches) == (2 if model_type in PACKED else 6)

    ours = 0
    for inputs, labels in batches:
        positions = {"position_ids": inputs["positions"]} if "positions" in inputs else {}
        logits = model(inputs["input"], use_cache=False, **positions).logits
        ours += F.cross_entropy(logits[0], labels[0], reduction="sum")
    theirs = 0
    for messages in CHATS[:6]:
        ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
        prompt = len(tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"])
        labels = torch.cat([torch.full((1, prompt), -100), ids[:, prompt:]], 1)
        theirs += model(ids, labels=labels, use_cache=False).loss * (ids.shape[1] - prompt)
    torch.testing.assert_close(ours, theirs)
    gradients = [
        torch.autograd.grad(loss / 100, list(model.parameters()), allow_unused=True) for loss in (ours, theirs)
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("config", "reason"),
    [(chat_job(), "llama3 attends across"), (packed_job(pack_conversations=False), "pack_conversations is off")],
)
def test_torchtitans_own_models_and_a_job_that_asks_get_one_conversation_a_row(config, reason, caplog):
    caplog.set_level(logging.INFO)
    batch = next(iter(loader_of(config)))
    assert (list(batch[0]), conversations_in([batch])) == (["input"], RENDERED[:1])
    assert reason in caplog.text


@both_modes
def test_each_epoch_holds_each_conversation_once_and_whole_in_a_new_order(mode):
    first, second = map(conversations_in, epochs_of(loader_of(packed_job(dataset_mode=mode, shuffle=True)), 2))
    assert sorted(first) == sorted(second) == sorted(RENDERED)
    assert first != second


@both_modes
def test_a_resume_is_exact_through_any_chain_of_layouts(mode):
    def run(ranks, batch_size, samples, state):
        config = packed_job(dataset_mode=mode, shuffle=True, local_batch_size=batch_size)
        loaders = [loader_of(config, ranks, rank) for rank in range(ranks)]
        for loader in loaders:
            loader.load_state_dict(state)
        rounds = islice(zip(*loaders, strict=True), samples // (ranks * batch_size))
        rows = [torch.stack([*inputs.values(), labels], 1) for batches in rounds for inputs, labels in batches]
        (saved,) = {json.dumps(loader.state_dict()) for loader in loaders}
        return torch.cat(rows), json.loads(saved)

    expected, final = run(1, 1, 30, {})
    state = {}
    for part, (ranks, batch_size) in zip(expected.split(6), [(2, 3), (3, 1), (1, 6), (2, 1), (3, 2)], strict=True):
        seen, state = run(ranks, batch_size, 6, state)
        assert torch.equal(seen, part)
    assert state == final and final["epoch"] >= 2


@both_modes
def test_a_resume_with_other_packing_says_so_and_gives_whole_conversations(mode, caplog):
    before = loader_of(packed_job(dataset_mode=mode))
    list(islice(before, 6))
    after = loader_of(packed_job(dataset_mode=mode, pack_conversations=False))
    after.load_state_dict(before.state_dict())
    assert conversations_in(islice(after, 1))[0] in RENDERED[8:17]
    assert "the packing changed since the checkpoint" in caplog.text


@both_modes
def test_a_long_conversation_is_refused_by_its_line_or_left_out_whole(mode, caplog):
    caplog.set_level(logging.INFO)
    write_records({"messages": messages} for messages in [CHATS[0], turns("q", "x" * 43), turns("q", "x" * 42)])
    with pytest.raises(ConfigError, match=r"chats.jsonl, line 2 is a conversation of 49 tokens.*skip_long_conv"):
        prepare_data(packed_job(dataset_mode=mode), 264)
    config = packed_job(dataset_mode=mode, skip_long_conversations=True)
    assert first_rows(config, 3) == [f"<s>{RENDERED[0]}", f"<s>[q]{{ {'x' * 42}</s>}}", f"<s>{RENDERED[0]}"]
    assert "1 more are longer than that, and are left out" in caplog.text
    with pytest.raises(ConfigError, match=r"Raise seq_len\.$"):
        first_rows(packed_job(dataset_mode=mode, skip_long_conversations=True, seq_len=4))


def test_validation_packs_conversations_too_and_none_comes_twice():
    config = packed_job()
    config.validation.dataset, config.validation.seq_len, config.validation.local_batch_size = "chats.jsonl", 40, 1
    batches = list(build_validation_dataloader(1, 0, build_tokenizer(config), config))
    assert sorted(conversations_in(batches)) == sorted(RENDERED)
    assert len(batches) < 20 and batches[0][0]["positions"].shape == (1, 40)


@both_modes
def test_the_start_of_a_job_shows_a_conversation_and_the_shares_of_its_tokens(mode, caplog):
    caplog.set_level(logging.INFO)
    write_records([{"messages": turns("q\x1b", "a\nb")}, {"messages": turns("r", "bcde")}])
    loader_of(packed_job(dataset_mode=mode, seq_len=25))
    assert caplog.messages[-1].endswith(
        "2 conversations, packed into 1 samples of 25 tokens. Of all tokens, 44% are trained and 20% are padding.\n"
        "The first conversation, with its trained tokens in [[ ]]:\n"
        "  <s>[q\\x1b][[ a\n"
        "  b</s>]]"
    )
