"""The checkpoint that lost half a model, and the workaround for it, both made by stock DCP on two ranks."""

import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers

from stagewise.checkpoint.storage import open_store
from stagewise.tools.repair import RepairOptions, open_input, plan_repair, write_repair
from stagewise.tools.repair.stage_order import AmbiguousOrderError
from stagewise.tools.verify import verify_checkpoint
from tests.integration.commands import on_ranks
from tests.integration.commands.running import packages_imported, stagewise
from tests.unit.tools.samples import assert_same, stock_read, trained

LAYERS = 8


def llama(seed, width=64):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": width, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=LAYERS, **sizes))
    for parameter in model.parameters():
        parameter.data.normal_()
    return model


def halves(model):
    """Each stage's state dict, after its `ModuleList` was sliced."""
    stages = [{}, {}]
    for name, tensor in model.state_dict().items():
        if found := re.fullmatch(r"model\.layers\.(\d+)(\..+)", name):
            stage, number = divmod(int(found[1]), LAYERS // 2)
            stages[stage][f"model.layers.{number}{found[2]}"] = tensor
        else:
            stages[0 if "embed" in name else 1][name] = tensor
    return stages


def with_moments(weights):
    return {
        "model": weights,
        "optimizer": {
            "state": {name: {"exp_avg": -tensor, "exp_avg_sq": tensor**2} for name, tensor in weights.items()}
        },
    }


@pytest.fixture
def save_on_two_ranks(ranks, tmp_path):
    def save(name, states):
        files = [tmp_path / f"{name}-{rank}.pt" for rank in (0, 1)]
        for state, file in zip(states, files, strict=True):
            torch.save(state, file)
        ranks(2).run(on_ranks.save_with_stock_dcp, files, tmp_path / name)
        return tmp_path / name

    return save


def test_the_lost_layers_are_named_and_cannot_be_repaired(save_on_two_ranks, tmp_path):
    model = llama(0)
    model.config.save_pretrained(tmp_path)
    half = save_on_two_ranks("half", halves(model))
    assert "Missing: model.layers.{4..7}.*" in stagewise(
        "verify", half, "--against", tmp_path / "config.json", status=1
    )
    assert "model.layers.{4..7}.*" in stagewise("repair", half, tmp_path / "out", "--against", tmp_path, status=1)
    assert not (tmp_path / "out").exists()


def test_the_prefixed_form_is_repaired_bit_for_bit_without_torchtitan(save_on_two_ranks, tmp_path):
    model, restored, out = llama(0), llama(1), tmp_path / "out"
    model.config.save_pretrained(tmp_path)
    prefixed = [{f"PP{rank}_{name}": tensor for name, tensor in own.items()} for rank, own in enumerate(halves(model))]
    commands = [
        ("repair", save_on_two_ranks("prefixed", prefixed), out),
        ("verify", out, "--against", tmp_path / "config.json"),
        ("diff", out, save_on_two_ranks("replicated", [model.state_dict()] * 2)),
        ("inspect", out),
    ]
    imported = packages_imported(*commands)
    assert "torch" in imported and not imported & {"torchtitan", "transformers"}
    dcp.load(restored.state_dict(), checkpoint_id=out, no_dist=True)
    assert_same(restored.state_dict(), model.state_dict())


@pytest.mark.parametrize("width", [24, 40, 64, 100, 172])
def test_a_collision_shows_without_a_reference_and_replicas_pass(save_on_two_ranks, width):
    model = llama(0, width)
    weights_only = verify_checkpoint(save_on_two_ranks("weights", halves(model)))
    assert [sign.kind for sign in weights_only.findings + weights_only.warnings] == ["collision"]
    trained_on = verify_checkpoint(save_on_two_ranks("all", map(with_moments, halves(model))))
    assert [finding.kind for finding in trained_on.findings] == ["collision"]
    for name, state in (("replicas", model.state_dict()), ("trained replicas", with_moments(model.state_dict()))):
        assert verify_checkpoint(save_on_two_ranks(name, [state] * 2)).ok


@pytest.mark.parametrize(
    ("dealt", "placement", "sharded"),
    [
        ([[[0, 1, 2]], [[3, 4, 5, 6, 7]]], None, False),
        ([[[0, 1], [4, 5]], [[2, 3], [6, 7]]], "loop", True),
        ([[[0, 1], [6, 7]], [[2, 3], [4, 5]]], "v", False),
    ],
    ids=["replicas", "interleaved shards", "v with replicas"],
)
def test_a_rescue_folder_of_four_ranks_gives_the_whole_model(ranks, tmp_path, dealt, placement, sharded):
    assert ranks(4).run(on_ranks.save_renumbered_stages, tmp_path / "step-1", dealt, sharded) == ["refused"] * 4
    with open_input([tmp_path / "step_1.rescue"]) as source:
        if placement:
            with pytest.raises(AmbiguousOrderError, match="--placement"):
                plan_repair(source)
        write_repair(plan_repair(source, RepairOptions(placement=placement)), open_store(tmp_path / "step-1"))
    others = {"step": 1} | {f"per_rank.{rank}.rank": rank for rank in range(4)}
    assert_same(stock_read(tmp_path / "step-1"), trained(8)[0].state_dict() | others)


@pytest.mark.parametrize("command", [(), ("repair",), ("export",), ("plan",)], ids=" ".join)
def test_help_has_examples_and_needs_no_torch(command):
    assert "torch" not in packages_imported([*command, "--help"])
    assert "Examples:\n" in stagewise(*command, "--help")
