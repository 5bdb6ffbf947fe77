import io
import zipfile

import fsspec
import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import stagewise
from stagewise.checkpoint.storage import open_store
from stagewise.errors import (
    ConfigError,
    CorruptCheckpointError,
    IncompleteCheckpointError,
    KeyCollisionError,
    UnsupportedCheckpointError,
)
from stagewise.tools.diff import diff_checkpoints
from stagewise.tools.repair import RepairOptions, open_input, plan_repair, write_repair
from stagewise.tools.repair.stage_order import AmbiguousOrderError
from tests.unit.tools import samples
from tests.unit.tools.samples import assert_same, full_state, stages_of, stock_read, stock_save, trained, with_prefixes

HALVES = [[0, 1], [2, 3]]


def repair(source, out, **choices):
    with open_input(source if isinstance(source, list) else [source]) as opened:
        write_repair(plan_repair(opened, RepairOptions(**choices)), open_store(out))
    return out


def assert_restores(out, model, optimizer):
    """It must hold what stock DCP would have saved of the unsplit model."""
    actual, expected = stock_read(out), stock_read(stock_save(full_state(model, optimizer), out.with_name("whole")))
    for state in (actual, expected):
        state["optimizer.param_groups.0.params"].sort()
    assert_same(actual, expected)


def save_files(folder, stages, names):
    folder.mkdir()
    for (stage, optimizer), name in zip(stages, names, strict=True):
        torch.save({"model_state_dict": stage.state_dict(), "optimizer": optimizer.state_dict()}, folder / name)
    return folder


@pytest.mark.parametrize(
    ("layers", "choices"),
    [
        ([[0], [1, 2, 3], [4, 5]], {}),
        ([[number] for number in range(12)], {}),
        ([[0, 1, 4, 5], [2, 3, 6, 7]], {"stages_per_rank": 2}),
        ([[0, 3], [1, 2]], {"stages_per_rank": 2, "placement": "v"}),
        ([[0, 1, 3], [2, 4]], {"stages_per_rank": 2, "layers": [2, 1, 1, 1]}),
        ([[2, 3], [0, 1]], {"order": ["PP1", "0"]}),
    ],
    ids=["uneven", "twelve stages", "interleaved", "v", "interleaved and uneven", "given order"],
)
def test_prefixed_stages_get_the_unsplit_names_with_their_optimizer_state(tmp_path, layers, choices):
    model, optimizer = trained(sum(map(len, layers)))
    before = samples.snapshot(stock_save(with_prefixes(stages_of(model, optimizer, layers)), tmp_path / "in"))
    assert_restores(repair(tmp_path / "in", tmp_path / "out", **choices), model, optimizer)
    assert samples.snapshot(tmp_path / "in") == before


def test_the_prefix_may_stand_before_each_name_and_the_result_resumes(tmp_path):
    model, optimizer = trained()
    state = {"model": {}, "optimizer": {"state": {}}, "step": 5}
    for rank, stage in enumerate(stages_of(model, optimizer, HALVES)):
        state["model"] |= {f"PP{rank}__orig_mod.{name}": tensor for name, tensor in stage[0].state_dict().items()}
        state["optimizer"]["state"] |= {
            f"PP{rank}_{k}": v for k, v in get_optimizer_state_dict(*stage)["state"].items()
        }
        state[f"PP{rank}_position"] = 10 * rank
    fresh = samples.Toy()
    resumed = torch.optim.AdamW(fresh.parameters())
    out = repair(stock_save(state, tmp_path / "in"), tmp_path / "out")
    assert stagewise.load(out, model=fresh, optimizer=resumed).extra["step"] == 5
    assert_same(fresh.state_dict(), model.state_dict())
    torch.testing.assert_close(resumed.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
    assert [stock_read(out)[f"per_rank.{rank}.position"] for rank in (0, 1)] == [0, 10]


def test_stage_files_join_in_the_order_of_their_numbers(tmp_path):
    model, optimizer = trained(11)
    model.head.weight.data = model.head.weight.data.T.contiguous().T
    stages = stages_of(model, optimizer, [[number] for number in range(11)])
    folder = save_files(tmp_path / "in", stages, [f"step500-stage{number}.pt" for number in range(11)])
    assert_restores(repair(folder, tmp_path / "out"), model, optimizer)


def test_files_are_read_from_and_written_to_urls(tmp_path):
    model, optimizer = trained()
    folder = save_files(tmp_path / "in", stages_of(model, optimizer, HALVES), ["0.pt", "1.pt"])
    for file in folder.iterdir():
        fsspec.filesystem("memory").pipe(f"{tmp_path.name}/in/{file.name}", file.read_bytes())
    out = repair(f"memory://{tmp_path.name}/in", f"memory://{tmp_path.name}/out", weights_only=True)
    assert diff_checkpoints(out, stock_save(model.state_dict(), tmp_path / "whole")).equal


@pytest.mark.parametrize("names", [["front.pt", "back.pt"], ["s1.pt", "s2.pt"], ["s1.pt", "s0.pt"]], ids=" ".join)
def test_an_order_in_doubt_is_asked_for(tmp_path, names):
    model, optimizer = trained()
    folder = save_files(tmp_path / "in", stages_of(model, optimizer, HALVES), names)
    with pytest.raises(AmbiguousOrderError, match="--order"):
        repair(folder, tmp_path / "out")
    assert_restores(repair(folder, tmp_path / "out", order=names), model, optimizer)


def test_a_file_that_was_zipped_again_is_not_misread(tmp_path):
    folder = save_files(tmp_path / "in", stages_of(*trained(), HALVES), ["0.pt", "1.pt"])
    with (
        zipfile.ZipFile(io.BytesIO((folder / "1.pt").read_bytes())) as old,
        zipfile.ZipFile(folder / "1.pt", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    with pytest.raises(UnsupportedCheckpointError, match="packed again"):
        repair(folder, tmp_path / "out")


def test_a_damaged_file_is_not_given_fresh_checksums(tmp_path):
    model, optimizer = trained()
    folder = save_files(tmp_path / "in", stages_of(model, optimizer, HALVES), ["0.pt", "1.pt"])
    samples.flip_a_bit_of(model.head.weight, folder)
    with pytest.raises(CorruptCheckpointError, match=r"1\.pt"):
        repair(folder, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("lost", "named"),
    [("PP0_", "stage 0"), ("PP1_", "stage 1"), ("PP2_", "last stage"), ("PP1_layers.0.", r"PP1 has no layers\.0")],
)
def test_what_is_lost_is_named_and_never_invented(tmp_path, lost, named):
    stages = enumerate(stages_of(*trained(6), [[0, 1], [2, 3], [4, 5]]))
    state = {f"PP{rank}_{name}": tensor for rank, (stage, _) in stages for name, tensor in stage.state_dict().items()}
    stock_save({name: tensor for name, tensor in state.items() if not name.startswith(lost)}, tmp_path / "in")
    with pytest.raises(IncompleteCheckpointError, match=named):
        repair(tmp_path / "in", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_gap_between_stages_that_kept_their_numbers_needs_confirming(tmp_path):
    weights = trained()[0].state_dict()
    for file, held in (("stage0.pt", ("embed", "layers.0")), ("stage1.pt", ("layers.3", "norm", "head"))):
        torch.save({name: tensor for name, tensor in weights.items() if name.startswith(held)}, tmp_path / file)
    with pytest.raises(IncompleteCheckpointError, match=r"no layers\.\{1\.\.2\}.*--order"):
        repair(tmp_path, tmp_path / "out")
    assert "layers.3.mix.weight" in stock_read(repair(tmp_path, tmp_path / "out", order=["0", "1"]))


def test_an_optimizer_that_collided_is_left_out_only_on_request(tmp_path):
    model, optimizer = trained()
    state = with_prefixes(stages_of(model, optimizer, HALVES))
    state["optimizer"] = state.pop("PP0_optimizer") | state.pop("PP1_optimizer")
    with pytest.raises(IncompleteCheckpointError, match="--weights-only"):
        repair(stock_save(state, tmp_path / "in"), tmp_path / "out")
    repaired = stock_read(repair(tmp_path / "in", tmp_path / "out", weights_only=True))
    assert_same(repaired, {f"model.{name}": tensor for name, tensor in model.state_dict().items()})


def test_differing_copies_of_a_weight_are_not_chosen_between_silently(tmp_path):
    model, optimizer = trained()
    state = with_prefixes(stages_of(model, optimizer, HALVES))
    state["PP0_model"]["norm.weight"] = torch.ones(4)
    with pytest.raises(ConfigError, match="--take"):
        repair(stock_save(state, tmp_path / "in"), tmp_path / "out")
    assert_restores(repair(tmp_path / "in", tmp_path / "out", take={"model.norm": "PP1"}), model, optimizer)


def test_replicas_are_not_taken_for_more_layers(tmp_path):
    model, optimizer = trained()
    first, last = stages_of(model, optimizer, HALVES)
    stock_save(with_prefixes([first, first, last, last]), tmp_path / "in")
    with pytest.raises(AmbiguousOrderError, match="--drop"):
        repair(tmp_path / "in", tmp_path / "out")
    assert_restores(repair(tmp_path / "in", tmp_path / "out", drop=["PP1", "PP3"]), model, optimizer)


def test_a_refused_save_is_repaired_from_its_rescue_folder(tmp_path):
    model, optimizer = trained()
    parts, optimizers = zip(*stages_of(model, optimizer, [[0], [1, 2, 3]]), strict=True)
    with pytest.raises(KeyCollisionError):
        stagewise.save(tmp_path / "step-3", model=parts, optimizer=optimizers, extra={"step": 3})
    stagewise.save(tmp_path / "whole", model=model, optimizer=optimizer, extra={"step": 3})
    assert_same(stock_read(repair(tmp_path / "step_3.rescue", tmp_path / "step-3")), stock_read(tmp_path / "whole"))
