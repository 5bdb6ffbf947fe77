from operator import attrgetter

import pytest

from torchtitan.stagewise.config import check_world_size, ranks_needed

OLD = """
[job]
use_for_integration_test = true
[model]
name = "llama2"
norm_type = "fused_rmsnorm"
tokenizer_path = "./tokenizer.model"
[optimizer]
fused = false
[training]
batch_size = 12
warmup_steps = 3
data_parallel_degree = 2
tensor_parallel_degree = 4
enable_loss_parallel = false
compile = true
enable_float8_linear = true
enable_fsdp_float8_all_gather = true
[experimental]
pipeline_parallel_degree = 2
pipeline_parallel_split_points = ["layers.1", "layers.3", "layers.5"]
pipeline_parallel_schedule = "interleaved_1f1b"
pipeline_parallel_split_mode = "manual"
pipeline_parallel_microbatches = 4
enable_async_tensor_parallel = true
[metrics]
enable_color_printing = false
rank_0_only = false
[checkpoint]
enable_checkpoint = true
interval_type = "seconds"
interval = 600
model_weights_only = true
"""
NEW = """
[model]
name = "llama2"
hf_assets_path = "./tokenizer.model"
converters = ["quantize.linear.float8"]
[optimizer]
implementation = "foreach"
[lr_scheduler]
warmup_steps = 3
[training]
local_batch_size = 12
[compile]
enable = true
[quantize.linear.float8]
enable_fsdp_float8_all_gather = true
[parallelism]
data_parallel_shard_degree = 2
tensor_parallel_degree = 4
disable_loss_parallel = true
pipeline_parallel_degree = 2
pipeline_parallel_split_points = ["layers.1", "layers.3", "layers.5"]
pipeline_parallel_schedule = "Interleaved1F1B"
pipeline_parallel_microbatch_size = 3
enable_async_tensor_parallel = true
[metrics]
disable_color_printing = true
save_for_all_ranks = true
[checkpoint]
enable = true
interval = 0
interval_seconds = 600
last_save_model_only = true
keep_latest_k = 0
"""
MICROBATCH = "parallelism.pipeline_parallel_microbatch_size"
POINTS = "parallelism.pipeline_parallel_split_points"


def test_a_2024_file_is_the_same_job_as_its_twin_of_today(load):
    assert load(toml=OLD) == load(toml=NEW)


def test_one_line_says_what_became_what_and_one_names_the_ignored_keys(load, logged):
    load(toml=OLD)
    [note], [warning] = logged("INFO"), logged("WARNING")
    assert "training.batch_size -> training.local_batch_size;" in note
    assert f"experimental.pipeline_parallel_microbatches -> {MICROBATCH} = 3" in note
    assert "checkpoint.keep_latest_k = 0" in note
    assert "job.use_for_integration_test, model.norm_type, experimental.pipeline_parallel_split_mode" in warning


@pytest.mark.parametrize("flag", ["--model.norm_type layernorm", "--model.attn_mask_type block_causal"])
def test_an_old_key_that_asks_for_another_model_is_refused(refusal, flag):
    message = refusal(flag)
    assert "would be ignored" in message and "Remove the key" in message


@pytest.mark.parametrize("toml", [OLD, NEW], ids=["old-file", "new-file"])
@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        ("--training.batch_size 24", "training.local_batch_size", 24),
        ("--training.local_batch_size 24", "training.local_batch_size", 24),
        ("--checkpoint.no_enable_checkpoint", "checkpoint.enable", False),
        ("--checkpoint.no_enable", "checkpoint.enable", False),
        ("--checkpoint.interval_seconds 5", "checkpoint.interval_seconds", 5),
        ("--training.data_parallel_degree 8", "parallelism.data_parallel_shard_degree", 8),
        ("--parallelism.data_parallel_shard_degree 8", "parallelism.data_parallel_shard_degree", 8),
        ("--training.data_parallel_type ddp", "parallelism.data_parallel_replicate_degree", 2),
        ("--training.data_parallel_type ddp", "parallelism.data_parallel_shard_degree", 1),
        ("--experimental.pipeline_parallel_microbatches 2", MICROBATCH, 6),
        (f"--{MICROBATCH} 1 --training.batch_size 6", MICROBATCH, 1),
        ("--experimental.pipeline_parallel_split_points layers.2,layers.4", POINTS, ["layers.2", "layers.4"]),
        ("--parallelism.module_fqns_per_model_part a b", POINTS, []),
        ("--training.enable_float8_linear false", "model.converters", []),
        ("--model.converters=", "model.converters", []),
    ],
)
def test_a_flag_in_either_spelling_overrides_a_file_in_either(load, toml, flags, key, value):
    assert attrgetter(key)(load(flags, toml)) == value


def test_the_number_of_microbatches_holds_when_a_flag_changes_the_batch(load):
    assert load("--training.local_batch_size 20", OLD).parallelism.pipeline_parallel_microbatch_size == 5


def test_microbatches_must_divide_the_batch_unless_there_is_no_pipeline(load, refusal):
    assert "microbatches = 4 does not cut a local batch of 6" in refusal("--training.batch_size 6", OLD)
    assert load("--training.batch_size 6 --experimental.pipeline_parallel_degree 1", OLD).training.local_batch_size == 6


def test_the_interval_keeps_its_unit_when_a_flag_changes_it(load):
    seconds = load("--checkpoint.interval 30", OLD).checkpoint
    steps = load("--checkpoint.interval_type steps", OLD).checkpoint
    assert (seconds.interval, seconds.interval_seconds) == (0, 30)
    assert (steps.interval, steps.interval_seconds) == (600, 0)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("training.batch_size=4", "training.local_batch_size=8"),
        ("metrics.enable_color_printing=true", "metrics.disable_color_printing=true"),
        ("training.data_parallel_degree=2", "parallelism.data_parallel_shard_degree=4"),
        ("experimental.pipeline_parallel_microbatches=4", f"{MICROBATCH}=4"),
    ],
)
def test_two_spellings_that_disagree_in_one_place_are_refused(refusal, old, new):
    pipeline = "parallelism.pipeline_parallel_degree = 2"
    for message in (refusal(toml=f"{pipeline}\n{old}\n{new}"), refusal(f"--{new} --{old}", pipeline)):
        assert old.replace("=", " = ") in message
        assert new.partition("=")[0] in message


def test_two_spellings_that_agree_are_taken(load):
    toml = 'experimental.pipeline_parallel_schedule = "gpipe"\nparallelism.pipeline_parallel_schedule = "GPipe"'
    assert load(toml=toml).parallelism.pipeline_parallel_schedule == "GPipe"


def test_a_2024_file_keeps_the_defaults_of_2024(load):
    toml = "experimental.pipeline_parallel_degree = 2\ncheckpoint.enable_checkpoint = true"
    config = load(toml=toml)
    assert (config.parallelism.pipeline_parallel_microbatch_size, config.checkpoint.keep_latest_k) == (4, 0)
    assert load("--checkpoint.keep_latest_k 3", toml).checkpoint.keep_latest_k == 3


def test_a_2024_flag_does_not_bring_the_defaults_of_2024(load):
    config = load("--experimental.pipeline_parallel_degree 2 --checkpoint.enable_checkpoint", "[job]")
    assert (config.parallelism.pipeline_parallel_microbatch_size, config.checkpoint.keep_latest_k) == (1, 10)


def test_ddp_without_a_degree_replicates_over_the_ranks_that_are_left(load, monkeypatch):
    before_launch = load("--training.data_parallel_type ddp")
    assert ranks_needed(before_launch) == 2
    check_world_size(before_launch, 6)
    monkeypatch.setenv("WORLD_SIZE", "6")
    parallelism = load("--training.data_parallel_type ddp").parallelism
    assert (parallelism.data_parallel_replicate_degree, parallelism.data_parallel_shard_degree) == (3, 1)


@pytest.mark.parametrize(("written", "on"), [('""', False), ("false", False), ('"dynamic"', True), ("true", True)])
def test_each_form_of_fp8_linear_is_understood(load, written, on):
    assert load(toml=f"training.fp8_linear = {written}").model.converters == ["quantize.linear.float8"] * on


def test_the_float8_converter_answers_to_its_old_name(load):
    assert load(toml='model.converters = ["float8"]').model.converters == ["quantize.linear.float8"]


def test_a_wrong_value_is_reported_under_the_key_that_the_user_wrote(refusal):
    assert refusal(toml="training.batch_size = 0").startswith("job.toml (training.batch_size): ")
    assert 'training.batch_size = "x" must be a whole number' in refusal(toml='training.batch_size = "x"')


FLOAT8, MX = "quantize.linear.float8", "quantize.linear.mx"
SCHEDULE = "parallelism.pipeline_parallel_schedule"
LATER_SPELLINGS = {
    "lr_scheduler.lr_min = 0.1": "lr_scheduler.min_lr_factor = 0.1",
    "training.pipeline_parallel_degree = 2": f"parallelism.pipeline_parallel_degree = 2\n{MICROBATCH} = 4",
    'training.fsdp_reshard_after_forward = "never"': 'parallelism.fsdp_reshard_after_forward = "never"',
    "training.debug_moe_force_load_balance = true": "debug.moe_force_load_balance = true",
    "[parallelism]\npipeline_parallel_degree = 2\npipeline_parallel_microbatches = 4": (
        f"parallelism.pipeline_parallel_degree = 2\n{MICROBATCH} = 2"
    ),
    'experimental.pipeline_parallel_schedule = "FlexibleInterleaved1F1B"': f'{SCHEDULE} = "Interleaved1F1B"',
    f'{SCHEDULE} = "flexible_interleaved_1f1b"': f'{SCHEDULE} = "Interleaved1F1B"',
    'experimental.custom_model_path = "./my_models/model_x/"': 'experimental.custom_import = "my_models.model_x"',
    "[checkpoint]\nlast_save_model_weights_only = true\nlast_save_in_safetensors_format = true": (
        "[checkpoint]\nlast_save_model_only = true\nlast_save_in_hf = true"
    ),
    "checkpoint.initial_load_model_weights_only = false": "checkpoint.initial_load_model_only = false",
    "profiling.run_profiler = true": "profiling.enable_profiling = true",
    "validation.enabled = true": "validation.enable = true",
    '[float8]\nfilter_fqns = "wk,output"\nrecipe_name = "rowwise"\nemulate = true': (
        f'[{FLOAT8}]\nfilter_fqns = ["wk", "output"]\nrecipe_name = "rowwise"\nemulate = true'
    ),
    'model.converters = ["quantize.dense.float8"]\nquantize.dense.float8.filter_fqns = ["output"]': (
        f'model.converters = ["{FLOAT8}"]\n{FLOAT8}.filter_fqns = ["output"]'
    ),
    'model.converters = ["float8"]\nfloat8.moe_fqns_prototype = ["experts"]': (
        f'model.converters = ["{FLOAT8}", "quantize.grouped_mm.float8"]\nquantize.grouped_mm.float8.fqns = ["experts"]'
    ),
    'quantize.moe.float8.fqns = ["experts"]': 'quantize.grouped_mm.float8.fqns = ["experts"]',
    'model.converters = ["mx"]\n[mx]\nrecipe_name = "mxfp8"\nuse_fp8_dim1_cast_triton_kernel = false': (
        f'model.converters = ["{MX}"]\n[{MX}]\nrecipe_name = "mxfp8_cublas"\nmxfp8_dim1_cast_kernel_choice = "torch"'
    ),
    '[mx]\nfilter_fqns = ["wq"]\nmxfp8_dim1_cast_kernel_choice = "cuda"\nmoe_fqns_prototype = "experts"': (
        f'quantize.grouped_mm.mx.fqns = ["experts"]\n[{MX}]\nfilter_fqns = ["wq"]\n'
        'mxfp8_dim1_cast_kernel_choice = "cuda"'
    ),
}


@pytest.mark.parametrize("old", LATER_SPELLINGS)
def test_a_spelling_of_a_later_release_is_the_same_job_as_its_twin_of_today(load, old):
    assert load(toml=old) == load(toml=LATER_SPELLINGS[old]) != load(toml="[job]")


def test_keys_of_later_releases_that_mean_nothing_today_are_named(load, logged):
    harmless = {
        "float8.force_recompute_fp8_weight_in_bwd": "true",
        "parallelism.enable_compiled_autograd": "true",
        "experimental.torch_spmd": "true",
        "fault_tolerance.sync_steps": 5,
        "fault_tolerance.should_quantize": "true",
        "fault_tolerance.fragment_sync_delay": 1,
        "fault_tolerance.fragment_update_alpha": 0.5,
    }
    lines = "".join(f"{key} = {value}\n" for key, value in harmless.items())
    lines += 'float8.moe_fqns = ["experts"]\n'
    assert load(toml=f'{lines}[model]\nuse_flex_attn = true\nattn_mask_type = "causal"') == load(toml="[job]")
    kernel, experts, rest = logged("WARNING")
    assert "attention kernel" in kernel and "grouped_mm" in experts
    assert all(key in rest for key in harmless)
