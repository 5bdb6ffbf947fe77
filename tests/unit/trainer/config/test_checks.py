import itertools
import re
from unittest.mock import Mock

import pytest
from torch.distributed.pipelining.schedules import PipelineScheduleMulti, get_schedule_class
from torchtitan.distributed import ParallelDims

from stagewise import ConfigError
from torchtitan.stagewise.config import check_world_size, ranks_needed
from torchtitan.stagewise.config.pipeline_schedules import NEED_A_CSV, SCHEDULES, unmet_demand

PP = "--parallelism.pipeline_parallel_degree"
TP = "--parallelism.tensor_parallel_degree"
CP = "--parallelism.context_parallel_degree"
EP = "--parallelism.expert_parallel_degree"
SHARD = "--parallelism.data_parallel_shard_degree"
REPLICATE = "--parallelism.data_parallel_replicate_degree"
SCHEDULE = "--parallelism.pipeline_parallel_schedule"
MICROBATCH = "--parallelism.pipeline_parallel_microbatch_size"
EARLY = f"--optimizer.early_step_in_backward {PP} 1"
BEST = "--checkpoint.keep_best 1 --checkpoint.keep_best_by val_loss --validation.enable"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--training.steps 0", "training.steps = 0 must be above 0"),
        ("--training.global_batch_size 0", "must be above 0, or -1"),
        ("--training.max_norm 0", "inf turns clipping off"),
        (f"{PP} -2", "pipeline_parallel_degree = -2 must be above 0"),
        (f"{MICROBATCH} 0", "must be above 0"),
        ("--optimizer.lr -0.1", "optimizer.lr = -0.1 must be 0 or more"),
        ("--model.dropout 1", "at least 0 and below 1"),
        ("--checkpoint.keep_latest_k -1", "0 to keep all"),
        ("--validation.steps 0", "validation.steps = 0"),
        ("--activation_checkpoint.selective_ac_option ops", 'must be "op", or a number'),
        ("--optimizer.name SGD", '"SGD" is not one of Adam, AdamW'),
        (f"{SCHEDULE} interleaved", "Did you mean 'Interleaved1F1B'?"),
        ("--checkpoint.exclude_from_loading model,optimiser", "Did you mean 'optimizer'?"),
        ("--model.converters quantize.mx", "Did you mean 'quantize.linear.mx'?"),
        ("--fault_tolerance.enable", "does not support torchft"),
        ("--checkpoint.last_save_in_hf", "Add --checkpoint.last_save_model_only."),
        ("--checkpoint.initial_load_in_hf --checkpoint.no_initial_load_model_only", "needs checkpoint.initial_load_mo"),
        ("--checkpoint.initial_load_in_hf_quantized", "Add --checkpoint.initial_load_in_hf."),
        (f"--checkpoint.create_seed_checkpoint --checkpoint.no_enable {PP} 1", "Add --checkpoint.enable."),
        (f"--checkpoint.create_seed_checkpoint --checkpoint.load_only {PP} 1", "checkpoint.load_only forbids"),
        (f"--checkpoint.create_seed_checkpoint {TP} 2", f"Add {PP} 1 {TP} 1."),
        ("--optimizer.early_step_in_backward", "does not work with parallelism.pipeline_parallel_degree = 2"),
        (f"--training.seq_len 60 {TP} 2 {CP} 2", "must be a multiple of 8"),
        (f"{EARLY} --training.max_norm 1", "cannot clip them"),
        (f"{BEST} --checkpoint.interval 10 --validation.freq 7", "none of the 20 steps is both saved and validated"),
        (f"{BEST} --checkpoint.interval 0 --checkpoint.interval_seconds 9 --validation.freq 7", "would keep nothing"),
        ("--checkpoint.no_enable --checkpoint.load_step 4", "load_step needs checkpoint.enable"),
        ("--checkpoint.no_enable --checkpoint.load_only", "load_only needs checkpoint.enable"),
        ("--model.flavor pretrained --checkpoint.no_initial_load_in_hf", "add --model.random_weights"),
        ("--model.random_weights --checkpoint.initial_load_path seed", "Keep one."),
        ("--checkpoint.allow_mismatch tokeniser", "Did you mean 'tokenizer'?"),
        ("--training.seq_len 63", "Use 64."),
        ("--training.global_batch_size 12", "Use 16"),
        (f"{SHARD} -1 {REPLICATE} -1", "cannot both be -1"),
        (f"{SHARD} 2 {EP} 4", "= 4 must divide"),
        (f"{EP} 2 --parallelism.expert_tensor_parallel_degree 2", "must be 1 or equal"),
        (f"{EP} 2 {SCHEDULE} DualPipeV --activation_checkpoint.mode full", "cannot recompute activations"),
        (f"{SCHEDULE} PipelineScheduleMulti", "needs parallelism.pipeline_parallel_schedule_csv"),
        (f"{SCHEDULE}_csv plan.csv", "'plan.csv' is not a file"),
        ("--parallelism.pipeline_parallel_split_points b --parallelism.module_fqns_per_model_part a b", "Keep one."),
        (f"{TP} 2 --parallelism.enable_async_tensor_parallel", "needs a compiled model"),
        ("--activation_checkpoint.mode memory_budget", "needs a compiled model"),
        ("--training.dataloader.prefetch_factor 2", "needs worker processes"),
        ("--profiling.enable_profiling --profiling.profile_freq 3", "must be at least 4"),
        ("--training.steps 10 --lr_scheduler.total_steps 9", "--lr_scheduler.total_steps 10"),
        ("--validation.enable --validation.seq_len 128", "above training.seq_len = 64"),
        ("--validation.enable --validation.local_batch_size 6", "a multiple of the 4 microbatches"),
    ],
)
def test_a_job_that_cannot_run_is_refused_before_any_rank_starts(refusal, flags, message):
    assert message in refusal(flags)


def test_a_refusal_names_the_file_and_the_flag_that_clash(refusal):
    message = refusal(f"{MICROBATCH} 3", "training.local_batch_size = 8\nparallelism.pipeline_parallel_degree = 2")
    assert message.startswith(f"job.toml, {MICROBATCH}: training.local_batch_size = 8 is not a multiple")


@pytest.mark.parametrize(
    "flags",
    [
        f"{MICROBATCH} 3",
        f"{MICROBATCH} 8",
        "--training.local_batch_size 1",
        f"{SCHEDULE} DualPipeV --training.local_batch_size 2",
        f"{SCHEDULE} Interleaved1F1B --training.local_batch_size 10",
    ],
)
def test_the_flag_that_a_microbatch_refusal_offers_works(load, refusal, flags):
    offered = re.search(r"Try (.*)\.$", refusal(flags))[1]
    assert ranks_needed(load(f"{flags} {offered}")) == 2


@pytest.mark.parametrize("name", [name for name in SCHEDULES if name not in NEED_A_CSV])
def test_we_refuse_exactly_the_microbatch_counts_that_torch_refuses(name):
    schedule = get_schedule_class(name)
    looped = issubclass(schedule, PipelineScheduleMulti)
    for degree, microbatches in itertools.product((2, 3), range(1, 8)):
        stages = [
            Mock(group_size=degree, group_rank=0, stage_index=index, num_stages=degree * (1 + looped))
            for index in (0, degree)
        ]
        try:
            schedule(stages if looped else stages[0], microbatches)
            refused = False
        except ValueError:
            refused = True
        assert (unmet_demand(name, microbatches, degree) is not None) == refused, (degree, microbatches)


def test_validation_takes_the_training_batch_unless_it_is_given_one(load):
    validation = load("--validation.enable --training.local_batch_size 12").validation
    assert (validation.local_batch_size, validation.seq_len) == (12, 64)
    validation = load("--validation.enable --validation.local_batch_size 4 --validation.seq_len 32").validation
    assert (validation.local_batch_size, validation.seq_len) == (4, 32)


def test_steps_in_the_backward_pass_are_refused_where_the_ranks_would_accumulate(load):
    config = load(f"{EARLY} --training.global_batch_size 32 --training.max_norm inf")
    check_world_size(config, 4)
    with pytest.raises(ConfigError, match="takes 4 of them on 1 rank"):
        check_world_size(config, 1)


@pytest.mark.parametrize(("interval", "every", "steps"), [(10, 4, 21), (10, 7, 14), (0, 5, 20)])
def test_the_best_steps_may_go_by_a_validation_that_one_save_has(load, interval, every, steps):
    flags = f"{BEST} --checkpoint.interval {interval} --validation.freq {every} --training.steps {steps}"
    assert load(flags).checkpoint.keep_best == 1


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [("", 2), (f"{PP} 1", 1), (f"{TP} 2 {REPLICATE} 3", 12), (f"{SHARD} 2 {CP} 2", 8), (f"{EP} 4 {TP} 2", 8)],
)
def test_ranks_needed_is_the_fewest_that_run_the_job(load, flags, ranks):
    config = load(flags)
    assert ranks_needed(config) == ranks
    check_world_size(config, ranks)
    with pytest.raises(ConfigError, match=f"needs {ranks} rank"):
        check_world_size(config, ranks - 1)


@pytest.mark.parametrize(("shard", "replicate"), [(-1, 1), (-1, 2), (1, 1), (2, 2)])
def test_we_accept_the_world_sizes_that_upstream_accepts(load, shard, replicate):
    def accepts(function, *arguments):
        try:
            function(*arguments)
        except (ConfigError, AssertionError):
            return False
        return True

    config = load(f"{SHARD} {shard} {REPLICATE} {replicate}")
    for size in range(1, 17):
        assert accepts(check_world_size, config, size) == accepts(ParallelDims, replicate, shard, 1, 1, 2, 1, 1, size)


def test_the_global_batch_must_fit_the_ranks_that_were_started(load):
    config = load("--training.global_batch_size 16")
    check_world_size(config, 4)
    with pytest.raises(ConfigError, match="8 x 3 data-parallel ranks"):
        check_world_size(config, 6)


def test_a_seed_checkpoint_is_made_on_one_rank(load):
    with pytest.raises(ConfigError, match="NGPU=1"):
        check_world_size(load(f"--checkpoint.create_seed_checkpoint {PP} 1"), 2)
