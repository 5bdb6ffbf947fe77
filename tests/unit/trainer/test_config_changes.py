import dataclasses
import json

import pytest
import transformers

from torchtitan.stagewise.config import JobConfig, load_config
from torchtitan.stagewise.convert.from_hf import details_of_hf
from torchtitan.stagewise.models.registry import model_record, resolve_model
from torchtitan.stagewise.state.config_changes import config_record
from torchtitan.stagewise.state.initial_load import model_difference

LLAMA_3_1_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


@pytest.mark.parametrize(("rope", "expected"), [(LLAMA_3_1_ROPE, None), ({}, "scaling_factor was 1.0 and is 8.0")])
def test_the_8b_flavor_is_llama_3_1_and_differs_from_llama_3_in_its_rope_scaling(tmp_path, rope, expected):
    transformers.LlamaConfig(
        vocab_size=128256,
        intermediate_size=14336,
        num_key_value_heads=8,
        rms_norm_eps=1e-5,
        max_position_embeddings=131072,
        rope_parameters={"rope_theta": 500000.0, **rope},
    ).save_pretrained(tmp_path)
    job = {"model": model_record("llama3", "8B", resolve_model(load_config(["--model.flavor", "8B"]))[1])}
    assert model_difference(details_of_hf(tmp_path), job) == expected


def test_settings_that_only_say_how_to_train_are_no_difference():
    def details(**changes):
        return {"model": {"args": {"config": transformers.LlamaConfig(**changes).to_dict()}}}

    assert model_difference(details(), details(attention_dropout=0.1, pad_token_id=0, eos_token_id=7)) is None
    assert model_difference(details(), details(hidden_act="gelu")) == "hidden_act was silu and is gelu"


def test_the_recorded_config_holds_no_secret():
    @dataclasses.dataclass
    class Tracker:
        api_key: str = "hunter2"
        hf_token: str = "hunter2"
        max_tokens: int = 5
        mirrors: tuple = ("https://host/data?signature=hunter2",)

    config = dataclasses.make_dataclass("Config", [("tracker", Tracker, None)], bases=(JobConfig,))(tracker=Tracker())
    config.checkpoint.folder = "sftp://me:hunter2@host/run"
    record = config_record(config)
    assert "hunter2" not in json.dumps(record)
    assert (record["checkpoint"]["folder"], record["tracker"]["max_tokens"]) == ("sftp://host/run", 5)
    assert [path for path, value in config_record(JobConfig()).items() if "***" in json.dumps(value)] == []
