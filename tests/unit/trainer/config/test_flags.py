import shlex
from operator import attrgetter

import pytest
from torchtitan.config import ConfigManager

from torchtitan.stagewise.config import JobConfig

STAGES = [["tok_embeddings", "layers.0"], ["layers.1", "norm", "output"]]


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        ("--training.seq_len 32", "training.seq_len", 32),
        ("--training.seq-len=32", "training.seq_len", 32),
        ("--lr-scheduler.warmup-steps 7", "lr_scheduler.warmup_steps", 7),
        ("--training.steps 3 --training.steps 1e3", "training.steps", 1000),
        ("--checkpoint.load_step 4 --checkpoint.load_step -1", "checkpoint.load_step", -1),
        ("--optimizer.lr .5", "optimizer.lr", 0.5),
        ("--training.max_norm inf", "training.max_norm", float("inf")),
        ("--job.description=a=b-c", "job.description", "a=b-c"),
        ("--compile.enable", "compile.enable", True),
        ("--checkpoint.no_enable", "checkpoint.enable", False),
        ("--checkpoint.no-enable --checkpoint.enable", "checkpoint.enable", True),
        ("--checkpoint.enable False", "checkpoint.enable", False),
        ("--compile.enable=true", "compile.enable", True),
        ("--training.dataloader.pin-memory", "training.dataloader.pin_memory", True),
        ("--debug.seed None", "debug.seed", None),
        ("--optimizer.name adamw", "optimizer.name", "AdamW"),
        ("--parallelism.pipeline_parallel_schedule gpipe", "parallelism.pipeline_parallel_schedule", "GPipe"),
        ("--checkpoint.exclude_from_loading optimizer,rng", "checkpoint.exclude_from_loading", ["optimizer", "rng"]),
        ("--checkpoint.exclude_from_loading optimizer, rng", "checkpoint.exclude_from_loading", ["optimizer", "rng"]),
        ("--compile.components=", "compile.components", []),
        ("--checkpoint.keep_latest_k 1", "checkpoint.keep_latest_k", 1),
    ],
)
def test_a_flag_sets_its_key(load, flags, key, value):
    result = attrgetter(key)(load(flags))
    assert (result, type(result)) == (value, type(value))


@pytest.mark.parametrize("value", ["tok_embeddings,layers.0 layers.1,norm,output", shlex.quote(str(STAGES))])
def test_the_modules_of_each_stage_can_be_given_as_a_flag(load, value):
    assert load(f"--parallelism.module_fqns_per_model_part {value}").parallelism.module_fqns_per_model_part == STAGES


def test_a_command_line_means_what_it_means_to_upstream(load):
    flags = (
        "--training.steps=7 --optimizer.lr 3e-4 --checkpoint.enable --checkpoint.no-initial-load-model-only "
        "--checkpoint.exclude_from_loading lr_scheduler,dataloader --parallelism.context_parallel_load_balancer None "
        "--quantize.linear.float8.recipe_name rowwise --activation_checkpoint.selective_ac_option op"
    )
    ours = load(flags, "[training]\nsteps = 3\nmax_norm = 2\n[training.dataloader]\nnum_workers = 2")
    assert ours == ConfigManager(JobConfig).parse_args(["--job.config_file", "job.toml", *flags.split()])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--training.stepz 3", "--training.stepz: there is no such flag. Did you mean --training.steps?"),
        ("--steps 3", "Did you mean --training.steps?"),
        ("--training.lr 0.1", "Did you mean --optimizer.lr?"),
        ("--training.pipeline_parallel_schedule GPipe", "Did you mean --parallelism.pipeline_parallel_schedule?"),
        ("--parallelism.microbatch_size 2", "Did you mean --parallelism.pipeline_parallel_microbatch_size?"),
        ("--no-checkpoint.enable", "Did you mean --checkpoint.no_enable?"),
        ("--checkpoint.no_enabel", "Did you mean --checkpoint.no_enable?"),
        ("--debug.xyzzy", "[debug] has seed, deterministic,"),
        ("--training.no_steps", "training.steps is not a switch"),
        ("--checkpoint.no_enable false", "takes no value"),
        ("--training.steps --checkpoint.enable", "--training.steps: the value is missing"),
        ("--training.steps ten", '--training.steps: training.steps = "ten" must be a whole number'),
        ("--optimizer.lr 0,001", "with a point for decimals"),
        ("--checkpoint.enable maybe", "must be true or false"),
        ("--job.dump_folder my runs", "Put a value with spaces in quotes"),
        ("--job.dump_folder “runs”", "curly quotes"),
        ("--compile.components [model,loss]", "is not a list"),
        ("—training.steps 3", "two plain hyphens. Write --training.steps."),
        ("--checkpoint.enable -training.steps 3", "Write --training.steps."),
        ("job.toml", "Write --job.config_file job.toml."),
    ],
)
def test_a_wrong_flag_is_refused_with_the_right_form(refusal, flags, message):
    assert message in refusal(flags)


def test_help_lists_our_keys_beside_upstreams(load, capsys):
    with pytest.raises(SystemExit) as caught:
        load("--training.steps 3 --help")
    assert caught.value.code == 0
    text = capsys.readouterr().out
    assert "--checkpoint.interval-seconds" in text
    assert "--optimizer.lr" in text
