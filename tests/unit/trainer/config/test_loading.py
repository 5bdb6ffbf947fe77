import re
import sys
from operator import attrgetter
from pathlib import Path

import pytest
from torchtitan.config import JobConfig as UpstreamConfig

from torchtitan.stagewise.config import JobConfig, check_world_size, load_config
from torchtitan.stagewise.config.dotted_keys import Keys
from torchtitan.stagewise.config.legacy_keys import OLD_KEYS

ROOT = Path(__file__).parents[4]

CUSTOM = """
from dataclasses import dataclass, field
from torchtitan.config import job_config

@dataclass
class Training(job_config.Training):
    batch_size: int = 5
    gc_freq: int = 7

@dataclass
class Probe:
    layers: list[int] = field(default_factory=list)
    bounds: tuple[float, float] = (0.0, 1.0)
    weights: dict[str, float] = field(default_factory=dict)

    def __post_init__(self):
        assert len(self.layers) < 3, "probe.layers takes two layers at most"

@dataclass
class JobConfig:
    training: Training = field(default_factory=Training)
    probe: Probe = field(default_factory=Probe)
"""


@pytest.fixture(params=["", "from __future__ import annotations"], ids=["types", "string-annotations"])
def custom_module(request, tmp_path, monkeypatch):
    (tmp_path / "probe_config.py").write_text(request.param + CUSTOM)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("probe_config", None)


def test_flags_override_the_file_and_the_file_overrides_the_defaults(load):
    training = load("--training.steps 5", "[training]\nsteps = 3\nseq_len = 32").training
    assert (training.steps, training.seq_len, training.gc_freq) == (5, 32, 50)


def test_a_file_takes_nothing_from_the_default_job(load):
    assert load(toml="[job]").parallelism == JobConfig().parallelism


def test_without_a_file_the_job_is_the_debug_model():
    from_file = load_config([f"--job.config-file={ROOT / 'train_configs/debug_model.toml'}"])
    from_file.job.config_file = None
    assert load_config([]) == from_file


@pytest.mark.parametrize(
    ("world_size", "flags", "toml", "degree"),
    [
        ("1", "", None, 1),
        ("2", "", None, 2),
        ("1", "--parallelism.pipeline_parallel_degree 2", None, 2),
        ("1", "--experimental.pipeline_parallel_degree 2", None, 2),
        ("1", "", "parallelism.pipeline_parallel_degree = 2", 2),
    ],
)
def test_only_the_default_job_shrinks_to_one_rank(load, monkeypatch, world_size, flags, toml, degree):
    monkeypatch.setenv("WORLD_SIZE", world_size)
    assert load(flags, toml).parallelism.pipeline_parallel_degree == degree


@pytest.mark.parametrize(
    "key",
    [
        "job.dump_folder",
        "model.hf_assets_path",
        "training.dataset",
        "training.dataset_path",
        "validation.dataset_path",
        "checkpoint.folder",
        "checkpoint.initial_load_path",
        "metrics.save_tb_folder",
    ],
)
def test_a_tilde_is_the_home_folder(load, monkeypatch, key):
    monkeypatch.setenv("HOME", "/home/zoë")
    assert attrgetter(key)(load(toml=f'{key} = "~/my runs"')) == "/home/zoë/my runs"


def test_the_config_file_may_be_under_a_tilde(load, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "mon café.toml").write_text("training.steps = 3")
    assert load("'--job.config_file=~/mon café.toml'").training.steps == 3


def test_checkpoints_may_be_at_a_url_but_logs_may_not(load, refusal):
    checkpoint = load("--checkpoint.folder s3://bucket/run --checkpoint.initial_load_path s3://bucket//a/").checkpoint
    assert (checkpoint.folder, checkpoint.initial_load_path) == ("s3://bucket/run", "s3://bucket//a/")
    message = refusal("--job.dump_folder s3://me:secret@bucket/run")
    assert "checkpoint.folder" in message
    assert "secret" not in message


def test_loading_is_silent_and_leaves_nothing_behind(load, logged, tmp_path):
    first = load("--model.hf_assets_path nowhere/tokenizer.model")
    first.compile.components.clear()
    assert load().compile.components == ["model", "loss"]
    assert (logged("INFO"), logged("WARNING"), list(tmp_path.iterdir())) == ([], [], [])


@pytest.mark.usefixtures("custom_module")
def test_a_custom_module_adds_keys_to_files_and_flags(load):
    toml = 'job.custom_config_module = "probe_config"\n[probe]\nbounds = [0.25, 2]\nweights = {a = 0.1}'
    config = load("--probe.layers 1,2 --training.batch_size 3", toml)
    assert (config.probe.layers, config.probe.bounds, config.probe.weights) == ([1, 2], (0.25, 2.0), {"a": 0.1})
    assert (config.training.batch_size, config.training.local_batch_size, config.training.gc_freq) == (3, 8, 7)
    assert isinstance(config, JobConfig)


@pytest.mark.usefixtures("custom_module")
def test_a_custom_section_derived_from_upstreams_keeps_our_defaults(load):
    assert load("--job.custom-config-module probe_config", "[job]").training.dataset == "pydoc"


@pytest.mark.usefixtures("custom_module")
def test_a_custom_modules_own_check_becomes_a_config_error(refusal):
    assert "two layers at most" in refusal("--job.custom_config_module probe_config --probe.layers 1 2 3")


def test_a_custom_module_that_is_not_there_is_named(refusal):
    assert "No module named 'not_there'" in refusal("--job.custom_config_module not_there")


@pytest.mark.parametrize("name", ["llama2_7b", "llama3_8b", "llama3_70b"])
def test_a_shipped_job_fits_the_gpus_that_its_comment_names(name, logged):
    path = ROOT / "train_configs" / f"{name}.toml"
    config = load_config(["--job.config_file", str(path)])
    gpus = int(re.search(r"on (\d+) GPUs", path.read_text())[1])
    for count in (gpus // 2, gpus, gpus * 2):
        check_world_size(config, count)
    assert config.parallelism.pipeline_parallel_degree > 1
    assert config.checkpoint.enable
    assert logged("INFO") + logged("WARNING") == []


def test_the_manual_names_every_old_key_and_every_key_that_differs_from_upstream():
    upstream = Keys(UpstreamConfig).defaults
    ours = [key for key, default in Keys().defaults.items() if key not in upstream or upstream[key] != default]
    manual = (ROOT / "docs/configuration.md").read_text()
    assert [key for key in [*ours, *OLD_KEYS] if f"`{key}`" not in manual] == []


def test_the_choices_of_a_custom_config_replace_upstreams(load, refusal, tmp_path, monkeypatch):
    (tmp_path / "muon_config.py").write_text(
        "from dataclasses import dataclass, field\nfrom typing import Literal\n"
        "@dataclass\nclass Optimizer:\n    name: Literal['Muon', 'adamw'] = 'Muon'\n"
        "@dataclass\nclass JobConfig:\n    optimizer: Optimizer = field(default_factory=Optimizer)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert load("--job.custom_config_module muon_config --optimizer.name muon").optimizer.name == "Muon"
    assert "not one of Muon, adamw" in refusal("--job.custom_config_module muon_config --optimizer.name Adam")
