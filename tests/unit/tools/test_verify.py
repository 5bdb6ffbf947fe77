import json
import re
import warnings
from copy import deepcopy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import stagewise
from stagewise.checkpoint.format.builder import build_checkpoint
from stagewise.checkpoint.format.index import Role
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.run.step_folders import find_run
from stagewise.errors import ConfigError
from stagewise.huggingface.model_config import read_model_config
from stagewise.tools.diff import diff_checkpoints
from stagewise.tools.inspect import inspect_checkpoint, inspect_run
from stagewise.tools.reference_model import ReferenceModel
from stagewise.tools.verify import verify_checkpoint
from tests.unit.reliability.runs import DAMAGES, damage
from tests.unit.tools.samples import Toy, flip_a_bit_of, full_state, stages_of, stock_save, trained, with_prefixes


def found(result):
    assert result.ok == (not result.findings)
    return {finding.kind: set(finding.names) for finding in result.findings}


def warned(result):
    return {finding.kind: set(finding.names) for finding in result.warnings}


def toy_reference():
    return ReferenceModel.from_layout("the toy", stagewise.plan_stages(Toy(), 1))


def test_a_sound_checkpoint_passes(save, tmp_path):
    result = verify_checkpoint(save(trained()[0], tmp_path))
    assert (found(result), result.warnings, result.tensors) == ({}, [], 11)


def test_a_flipped_bit_is_traced_to_its_tensor(save, tmp_path):
    model, _ = trained()
    flip_a_bit_of(model.layers[2].mix.weight, save(model, tmp_path))
    assert found(verify_checkpoint(tmp_path)) == {"checksum": {"layers.2.mix.weight"}}


def test_a_cut_file_is_named_with_what_it_loses(save, tmp_path):
    (file,) = save(trained()[0], tmp_path).glob("*.distcp")
    file.write_bytes(file.read_bytes()[:-10])
    result = verify_checkpoint(tmp_path)
    contents = StoredCheckpoint(tmp_path).contents
    # Our files end in the checksums of all their chunks.
    assert found(result) == {"file": set(contents.entries) if contents.format_version else {"head.weight"}}
    assert inspect_checkpoint(tmp_path).findings == result.findings
    assert file.name in result.findings[0].message


def test_a_damaged_index_is_a_finding(save, tmp_path):
    (save(trained()[0], tmp_path) / ".metadata").write_bytes(b"\x80\x04 cut")
    is_ours = (tmp_path / "stagewise.json").exists()
    assert found(verify_checkpoint(tmp_path)) == {"metadata" if is_ours else "index": set()}


@pytest.mark.parametrize(("file", "harm"), [*DAMAGES, (".metadata", "flip"), (".metadata", "delete")])
def test_damage_to_each_kind_of_file_is_a_finding_that_names_it(tmp_path, file, harm):
    stagewise.save(tmp_path, model=trained()[0])
    path = damage(tmp_path, file, harm)
    (finding,) = verify_checkpoint(tmp_path).findings
    assert path.name in finding.message


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e5m2], ids=str)
def test_nan_and_inf_are_found_and_large_numbers_are_not(save, tmp_path, dtype):
    model = nn.Module()
    for name, fill, last in (("nan", 0, torch.nan), ("inf", 0, -torch.inf), ("large", torch.finfo(dtype).max, 0)):
        model.register_buffer(name, torch.tensor([fill] * 7 + [last], dtype=torch.float32).to(dtype))
    result = verify_checkpoint(save(model, tmp_path))
    assert (found(result), warned(result)) == ({"nan": {"nan"}}, {"inf": {"inf"}})


def test_a_missing_shard_is_found(tmp_path):
    with build_checkpoint(tmp_path) as builder:
        builder.add_shard("weight", torch.ones(2, 4), (0, 0), (4, 4), Role.MODEL)
    assert found(verify_checkpoint(tmp_path)) == {"coverage": {"weight"}}


def test_the_recorded_key_list_shows_what_is_missing(tmp_path):
    model = Toy()
    with build_checkpoint(tmp_path, layout=stagewise.plan_stages(model, 2)) as builder:
        for name, tensor in model.state_dict().items():
            if not name.startswith("layers.3."):
                builder.add(name, tensor)
    assert found(verify_checkpoint(tmp_path)) == {"missing": {"layers.3.mix.weight", "layers.3.norm.weight"}}


def test_a_gap_in_the_layers_warns_and_a_reference_makes_it_a_finding(tmp_path):
    state = {name: tensor for name, tensor in Toy().state_dict().items() if not name.startswith("layers.1.")}
    result = verify_checkpoint(stock_save(state, tmp_path))
    assert (found(result), warned(result)) == ({}, {"gap": {"layers.1"}})
    assert found(verify_checkpoint(tmp_path, toy_reference())) == {
        "missing": {"layers.1.mix.weight", "layers.1.norm.weight"}
    }
    assert any("--against" in line for line in result.not_checked)


def test_optimizer_state_without_its_weights_warns_of_their_loss(tmp_path):
    state = full_state(*trained())
    del state["model"]["head.weight"]
    assert warned(verify_checkpoint(stock_save(state, tmp_path))) == {"orphan": {"model.head.weight"}}


def test_prefixed_keys_are_pointed_to_repair(tmp_path):
    result = verify_checkpoint(stock_save(with_prefixes(stages_of(*trained(), [[0, 1], [2, 3]])), tmp_path))
    assert (found(result), warned(result).keys()) == ({}, {"prefixed"})
    assert found(verify_checkpoint(tmp_path, toy_reference())).keys() == {"prefixed"}


def test_files_without_crcs_are_said_to_be_unchecked(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        stock_save(Toy().state_dict(), tmp_path)
    finally:
        torch.serialization.set_crc32_options(True)
    result = verify_checkpoint(tmp_path)
    assert any("without CRCs" in line for line in result.not_checked)
    assert not any("CRC" in line for line in result.checked)


def test_an_unknown_architecture_is_still_checked_for_its_depth(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_layer": 6}), encoding="utf-16")
    against = ReferenceModel.from_config(read_model_config(tmp_path))
    result = verify_checkpoint(stock_save({"model": Toy().state_dict()}, tmp_path / "step"), against)
    assert found(result) == {"missing": {"model.layers.4", "model.layers.5"}}
    assert any("within layers" in line for line in result.not_checked)


@pytest.mark.parametrize(
    ("content", "cause"),
    [("{", "not valid JSON"), ("[]", "not a JSON object"), ("{}", "num_hidden_layers"), ('{"n_layer": "2"}', "whole")],
)
def test_a_config_that_cannot_be_used_says_why(tmp_path, content, cause):
    (tmp_path / "model.json").write_text(content)
    with pytest.raises(ConfigError, match=cause):
        ReferenceModel.from_config(read_model_config(tmp_path / "model.json"))


@pytest.mark.parametrize("harm", ["flip", "footer", "delete"])
@pytest.mark.parametrize("which", [0, 1], ids=["file", "mirror"])
def test_either_copy_of_the_frozen_weights_is_checked_and_one_is_enough_to_resume(tmp_path, which, harm):
    model = Toy()
    model.embed = nn.Embedding(1 << 16, 4).requires_grad_(False)
    with stagewise.Checkpointer(tmp_path, model=model) as checkpoints:
        checkpoints.save(1)
        checkpoints.save(2)
    (pair,) = StoredCheckpoint(tmp_path / "step-2").contents.mirrors.items()
    for copy, expected in ((pair[which], {"mirror": {pair[which]}}), (pair[1 - which], None)):
        file = tmp_path / "step-2" / copy
        raw = bytearray(file.read_bytes())
        raw[-9 if harm == "footer" else len(raw) // 2] ^= 1
        file.unlink()
        if harm != "delete":
            file.write_bytes(raw)
        lost = {"checksum" if harm == "flip" else "file": {"embed.weight"}}
        assert found(verify_checkpoint(tmp_path / "step-2")) == (expected or lost)
        if expected:
            loaded = deepcopy(model)
            nn.init.zeros_(loaded.embed.weight)
            stagewise.load(tmp_path / "step-2", model=loaded)
            assert torch.equal(loaded.embed.weight, model.embed.weight)
        if harm == "delete":
            assert inspect_run(find_run(tmp_path)).resume == (2 if expected else 1)


def test_what_the_atomic_writer_wrote_is_checked_and_compares_with_stock(tmp_path):
    state = full_state(*trained()) | {
        "run": {"name": re.compile("a"), "seeds": [torch.ones(2), {"cpu": torch.ones(1)}]}
    }
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state, storage_writer=stagewise.AtomicStorageWriter(tmp_path / "ours"), no_dist=True)
    result = verify_checkpoint(tmp_path / "ours", toy_reference())
    assert (found(result), result.warnings) == ({}, []) and "checksums" in result.checked
    assert any("run.name" in line for line in result.not_checked)
    ours, stock = inspect_checkpoint(tmp_path / "ours"), inspect_checkpoint(stock_save(state, tmp_path / "stock"))
    assert [(key.name, key.role) for key in ours.keys] == [(key.name, key.role) for key in stock.keys]
    assert diff_checkpoints(tmp_path / "ours", tmp_path / "stock").equal
    flip_a_bit_of(state["model"]["head.weight"], tmp_path / "ours")
    assert found(verify_checkpoint(tmp_path / "ours")) == {"checksum": {"model.head.weight"}}
