"""Runs the `bash` and `python` blocks of the README and the manual. Those marked `sh` or `py` are not meant to run."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import stagewise
from tests.integration.huggingface.models import assert_identical, loaded, stored_tensors
from tests.integration.huggingface.test_example import SMOLLM2, small_stand_in
from tests.integration.training import jobs
from tests.unit.checkpoint.models import assert_same, tensors_of

README = jobs.ROOT / "README.md"
PAGES = [README, *sorted((jobs.ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    return [text for marked, text in FENCED.findall((jobs.ROOT / page).read_text()) if marked == language]


def follow(page, folder, **variables):
    """Run the page's commands in a folder that looks like a clone, and return their output."""
    for name in ("run_llama_train.sh", "train_configs", "examples", "LICENSE"):
        (folder / name).symlink_to(jobs.ROOT / name)
    (folder / ".venv").symlink_to(sys.prefix)
    script, environment = "".join(blocks(page, "bash")), jobs.environment(**variables)
    done = subprocess.run(["bash", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def follow_with_narrow_model(page, folder):
    job = (jobs.ROOT / "train_configs" / "debug_model.toml").read_text().replace('"debugmodel"', '"narrow"')
    registration = '[experimental]\ncustom_import = "tests.integration.training.small_models"\n'
    (folder / "narrow.toml").write_text(job + registration)
    return follow(page, folder, CONFIG_FILE="narrow.toml")


def execute(programs, folder):
    """Run programs one after the other, as a reader would paste them, and return their variables."""
    variables = {}
    with contextlib.chdir(folder), mock.patch.object(sys, "argv", ["program", "outputs/example"]):
        for program in programs:
            exec(program, variables)
    return variables


def execute_on_rank(programs, folder):
    execute(programs, folder)


def step_names(run):
    return sorted(step.name for step in Path(run).glob("step*"))


@pytest.mark.nightly
@pytest.mark.parametrize("page", ["README.md", "docs/finetuning.md"])
def test_the_fine_tune_on_chats_trains_resumes_and_exports_a_merged_model(page, tmp_path):
    source, tokenizer = small_stand_in(tmp_path / SMOLLM2)
    output = follow(page, tmp_path)
    assert "saved as PP=2, resumed as PP=3" in output and "Training completed at step 20" in output
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "my-smollm2").state_dict()
    trained = jobs.read_checkpoint(tmp_path / "outputs/lora_smollm2_135m/checkpoint/step-20")
    for name, weight in source.state_dict().items():
        layer = f"base_model.model.{name.removesuffix('.weight')}"
        if name.endswith("_proj.weight"):  # At the default alpha, which is twice the rank.
            update = 2 * trained[f"{layer}.lora_B.default.weight"] @ trained[f"{layer}.lora_A.default.weight"]
            assert update.abs().max() > 1e-4
            weight = weight + update
        torch.testing.assert_close(exported[name], weight, rtol=0, atol=1e-6)
    assert AutoTokenizer.from_pretrained(tmp_path / "my-smollm2").chat_template == tokenizer.chat_template
    execute(blocks("docs/finetuning.md", "python"), tmp_path)


@pytest.mark.nightly
def test_the_commands_page_trains_under_torchrun_and_its_commands_work_on_that_run(tmp_path):
    assert "Training completed at step 4" in follow("docs/commands.md", tmp_path)
    assert (tmp_path / "my-model" / "config.json").exists() and (tmp_path / "weights.pt").exists()


def test_the_training_guide_resumes_in_another_layout_and_rolls_back(tmp_path):
    output = follow_with_narrow_model("docs/training.md", tmp_path)
    assert "saved as PP=2, resumed as TP=2" in output and output.count("Training completed at step 6") == 2
    assert step_names(tmp_path / "outputs/checkpoint") == ["step-2", "step-6", "step_4.abandoned", "step_6.abandoned"]


def test_the_data_guide_trains_on_a_text_file(tmp_path):
    assert "Training completed at step 4" in follow_with_narrow_model("docs/data.md", tmp_path)


def test_the_guide_to_failures_resumes_the_step_before_a_damaged_one(tmp_path):
    assert "Resumed step 2" in follow_with_narrow_model("docs/reliability.md", tmp_path)
    assert step_names(tmp_path / "outputs/crash/checkpoint") == ["step-2", "step-4", "step_4.damaged"]


@pytest.mark.parametrize(("page", "run"), [("checkpoints", "out/run"), ("reliability", "out/long")])
def test_a_guides_loop_trains_and_then_resumes(page, run, tmp_path):
    loop = blocks(f"docs/{page}.md", "python")[:1]
    first, second = execute(loop, tmp_path), execute(loop, tmp_path)
    assert step_names(tmp_path / run) == ["step-20", "step-30"]
    assert (first["resumed"], second["resumed"].step) == (None, 30)
    assert_same(tensors_of(second["model"], second["optimizer"]), tensors_of(first["model"], first["optimizer"]))


def test_the_guide_to_checkpoints_rolls_back_keeps_renames_and_reads(tmp_path):
    variables = execute(blocks("docs/checkpoints.md", "python"), tmp_path)
    assert step_names(tmp_path / "out/run") == ["step-20", "step_30.abandoned"]
    assert variables["renamed"]["encoder"].weight.equal(variables["model"]["backbone"].weight)


def test_the_guide_to_your_own_loop_trains_an_adapter_and_merges_it(ranks, tmp_path):
    source, _ = small_stand_in(tmp_path / SMOLLM2)
    ranks(2).run(execute_on_rank, blocks("docs/pipeline.md", "python"), tmp_path)
    assert step_names(tmp_path / "outputs/example") == ["step-5"]
    assert (tmp_path / "outputs/adapter/adapter_model.safetensors").exists()
    merged = loaded(tmp_path / "outputs/merged").state_dict()
    for name, weight in source.state_dict().items():
        assert merged[name].equal(weight) != name.endswith("_proj.weight"), name


def test_the_programs_for_other_frameworks_save_and_export(ranks, tmp_path):
    small_stand_in(tmp_path / SMOLLM2)
    with_dcp, with_parts = blocks("docs/integrations.md", "python")
    ranks(2).run(execute_on_rank, [with_parts], tmp_path)
    assert_identical(stored_tensors(tmp_path / "out/model"), stored_tensors(tmp_path / SMOLLM2))
    ranks(1).run(execute_on_rank, [with_dcp], tmp_path)
    with stagewise.open_checkpoint(tmp_path / "out/plain") as saved:
        assert saved["step"] == 30


def test_the_readmes_loop_is_the_example_that_its_own_test_runs():
    example = (jobs.ROOT / "examples" / "own_loop.py").read_text()
    assert len(example.splitlines()) <= 15 and "rank" not in example
    assert blocks(README, "python") == [example]


def test_no_page_has_a_program_that_no_test_runs():
    with_commands = {page.stem for page in PAGES if blocks(page, "bash")}
    assert with_commands == {"README", "finetuning", "commands", "training", "data", "reliability"}
    with_python = {page.stem for page in PAGES if blocks(page, "python")} - {"reference"}
    assert with_python == {"README", "finetuning", "trainer", "pipeline", "checkpoints", "reliability", "integrations"}


def anchors(page):
    """The fragments that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading_and_the_readme_lists_every_page():
    broken, in_readme = [], set()
    for page in [*PAGES, jobs.ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", FENCED.sub("", page.read_text())):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
            if page == README:
                in_readme.add(target)
    assert broken == []
    assert set(PAGES[1:]) <= in_readme


def test_the_reference_explains_every_error():
    errors = {name for name in stagewise.__all__ if name.endswith("Error")}
    reference = (jobs.ROOT / "docs" / "reference.md").read_text()
    assert errors == set(re.findall(r"^#+ `stagewise\.(\w+Error)`", reference, re.MULTILINE))
