import json
import sys
from pathlib import Path

import pytest
import torch

import stagewise
from tests.unit.tools.samples import Toy, flip_a_bit_of, stages_of, stock_read, stock_save, trained, with_prefixes

CONFIGS = Path(__file__).parents[3] / "train_configs"


@pytest.mark.parametrize("command", ["inspect", "verify", "diff", "repair", "export", "import", "plan"])
@pytest.mark.parametrize("kind", ["missing", "empty", "file", "other"])
def test_a_path_that_is_no_checkpoint_gets_one_line_and_status_2(run, tmp_path, command, kind):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").write_text("some text")
    (tmp_path / "other" / "notes").mkdir(parents=True)
    second = [] if command in ("inspect", "verify", "plan") else [tmp_path / "out"]
    result = run(command, tmp_path / kind, *second)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert str(tmp_path / kind) in result.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("terminal", [False, True])
def test_markup_and_control_characters_in_a_key_print_as_text(run, tmp_path, monkeypatch, terminal):
    name, shown = "[/bold]:smile:\x1b[2J\n\u202e.w", r"[/bold]:smile:\x1b[2J\n\u202e.w"
    a = stock_save({name: torch.tensor([torch.nan])}, tmp_path / "a")
    b = stock_save({name: torch.ones(1)}, tmp_path / "b")
    prefixed = stock_save({f"PP0_{name}": torch.ones(1)}, tmp_path / "c")
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    for command in (("inspect", a, "--keys"), ("verify", a), ("diff", a, b), ("repair", prefixed, "--dry-run")):
        out = run(*command).out
        assert shown in out and "\x1b[2J" not in out and "\u202e" not in out, command


def test_piped_output_is_plain_and_folds_the_layers(run, tmp_path):
    model = Toy(layers=12, tied=True)
    stagewise.save(tmp_path, model=model, layout=stagewise.plan_stages(model, 2))
    result = run("inspect", tmp_path)
    assert "embed, layers.{0..5}" in result.out and "embed.weight = head.weight" in result.out
    assert "\x1b" not in result.out and "layers.7.mix" not in result.out and not result.err
    assert "layers.7.mix.weight" in run("inspect", tmp_path, "--keys").out


def test_a_finding_exits_1_and_json_names_it(run, tmp_path):
    model, _ = trained()
    for step in (1, 2):
        stagewise.save(tmp_path / f"step-{step}", model=model)
    assert run("verify", tmp_path).status == run("diff", tmp_path / "step-1", tmp_path / "step-2").status == 0
    flip_a_bit_of(model.head.weight, tmp_path / "step-2")
    result = run("verify", tmp_path, "--json")
    steps = json.loads(result.out)["steps"]
    assert (result.status, steps[0]["ok"], steps[1]["findings"][0]["names"]) == (1, True, ["head.weight"])
    assert json.loads(run("inspect", tmp_path, "--json").out)["resume"] == 2
    assert str(tmp_path / "step-2") in run("export", tmp_path, tmp_path.with_name("out.pt")).err


def test_json_stays_valid_when_a_gap_is_infinite(run, tmp_path):
    a, b = (stock_save({"x": torch.tensor(x)}, tmp_path / str(x)) for x in (1.0, torch.nan))
    result = run("diff", a, b, "--json")
    assert (result.status, json.loads(result.out, parse_constant=pytest.fail)["equal"]) == (1, False)


def test_a_dry_run_prints_the_mapping_and_nothing_is_written_over(run, tmp_path):
    source = stock_save(with_prefixes(stages_of(*trained(5), [[0, 1], [2, 3, 4]])), tmp_path / "in")
    result = run("repair", source, tmp_path / "out", "--dry-run")
    assert "PP1 model.layers.{0..2} -> model.layers.{2..4}" in " ".join(result.out.split())
    assert (result.status, (tmp_path / "out").exists()) == (0, False)
    assert run("repair", source, source).status == run("repair", source, source / "out").status == 2
    assert [run("repair", source, tmp_path / "out").status for _ in range(2)] == [0, 2]


def test_the_order_is_asked_for_on_a_terminal_only(run, tmp_path, monkeypatch):
    model, optimizer = trained()
    for (stage, _), name in zip(stages_of(model, optimizer, [[0], [1, 2, 3]]), ("front.pt", "back.pt"), strict=True):
        torch.save(stage.state_dict(), tmp_path / name)
    command = "repair", tmp_path / "back.pt", tmp_path / "front.pt", tmp_path / "out"
    assert run(*command).status == 2
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr("typer.prompt", lambda question: "front.pt, back.pt")
    assert run(*command).status == 0
    torch.testing.assert_close(stock_read(tmp_path / "out"), dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.nightly
def test_plan_sizes_llama_405b_from_flags(run):
    result = run("plan", CONFIGS / "llama3_70b.toml", "--model.flavor", "405B", "--ranks", 512, "--json")
    plan, published = json.loads(result.out), 405_853_388_800
    assert plan["parameters"] == sum(stage["parameters"] for stage in plan["stages"]) == published
    assert plan["checkpoint_bytes"] == 12 * published
    held = sum(rank["total_bytes"] * rank["devices"] for rank in plan["ranks"])
    assert held == pytest.approx(16 * published, rel=1e-3)


def test_verify_against_a_job_names_what_its_model_has(run, tmp_path):
    stock_save({"norm.weight": torch.ones(256), "freqs_cis": torch.ones(2)}, tmp_path)
    result = run("verify", tmp_path, "--against", CONFIGS / "debug_model.toml")
    assert result.status == 1
    assert "layers.{0..5}.*" in result.out and "freqs_cis" not in result.out
