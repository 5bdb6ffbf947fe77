import pytest

import stagewise
from stagewise.checkpoint.format.chunk_reader import ChunkReader
from stagewise.checkpoint.run.step_folders import find_run
from stagewise.tools.inspect import inspect_checkpoint, inspect_run
from tests.unit.tools.samples import Toy, stages_of, stock_save, trained, with_prefixes

BLOCK_BYTES, TABLE_BYTES = 4 * (16 + 4), 4 * 40


def test_the_stage_map_has_each_stages_rank_layers_and_bytes(tmp_path):
    model, optimizer = trained(tied=True)
    modules = [["embed", "layers.0"], ["layers.1", "layers.2"], ["layers.3"], ["norm", "head"]]
    layout = stagewise.plan_stages(model, 2, num_stages=4, placement="v", modules=modules)
    stagewise.save(tmp_path, model=model, optimizer=optimizer, layout=layout, extra={"step": 7})
    overview = inspect_checkpoint(tmp_path)
    assert [(stage.rank, stage.modules, stage.weight_bytes) for stage in overview.stages] == [
        (0, ["embed", "layers.0"], TABLE_BYTES + BLOCK_BYTES),
        (1, ["layers.{1..2}"], 2 * BLOCK_BYTES),
        (1, ["layers.3"], BLOCK_BYTES),
        (0, ["norm", "head"], 16 + TABLE_BYTES),
    ]
    assert all(stage.optimizer_bytes > 2 * stage.weight_bytes for stage in overview.stages)
    assert (overview.step, overview.ties) == (7, (("embed.weight", "head.weight"),))
    assert overview.parameters == sum(parameter.numel() for parameter in model.parameters())
    assert overview.bytes == sum(file.stat().st_size for file in tmp_path.glob("*.distcp"))


def test_no_data_file_is_read(save, tmp_path, monkeypatch):
    save(Toy(), tmp_path / "step-3")
    monkeypatch.setattr(ChunkReader, "_fill", lambda *arguments: pytest.fail("read a data file"))
    assert inspect_checkpoint(tmp_path / "step-3").step == inspect_run(find_run(tmp_path)).resume == 3


def test_prefixed_keys_are_drawn_as_stages(tmp_path):
    overview = inspect_checkpoint(stock_save(with_prefixes(stages_of(*trained(), [[0], [1, 2, 3]])), tmp_path))
    assert [stage.weight_bytes for stage in overview.stages] == [
        TABLE_BYTES + BLOCK_BYTES,
        3 * BLOCK_BYTES + 16 + TABLE_BYTES,
    ]


def test_a_run_names_the_step_that_a_resume_takes(tmp_path):
    model, folder = Toy(), tmp_path / "checkpoint"
    for step in (2, 10, 30):
        stagewise.save(folder / f"step-{step}", model=model)
    next((folder / "step-30").glob("*.distcp")).unlink()
    (folder / "step-40").mkdir()
    run = inspect_run(find_run(tmp_path))
    assert [(row.step, row.health) for row in run.steps] == [(2, "ok"), (10, "ok"), (30, "damaged"), (40, "unfinished")]
    with stagewise.Checkpointer(folder, model=model) as checkpointer:
        assert run.resume == checkpointer.resume().step == 10
