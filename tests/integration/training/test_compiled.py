"""The quick part of compiling under TP. The table of scenarios has whole compiled jobs."""

import pytest

from tests.integration.training import jobs
from tests.integration.training.scenarios import LOSS_TOLERANCE, TENSOR_TOLERANCE

TP = "--parallelism.pipeline_parallel_degree 1 --parallelism.tensor_parallel_degree 2 --compile.enable"
LOSS = "--compile.components loss"
LAYERS = "--compile.components model --compile.backend aot_eager --activation_checkpoint.mode full"


@pytest.mark.nightly
def test_a_resume_from_the_compile_cache_and_one_with_compiled_layers_follow_the_plain_job(tmp_path, eight_steps):
    for steps, compiled in ((1, LOSS), (2, LOSS), (4, LAYERS)):
        jobs.train(tmp_path, f"{TP} {compiled} --training.steps {steps} --lr_scheduler.total_steps 8")
    assert jobs.curve_difference(jobs.curve(tmp_path), jobs.curve(eight_steps.folder)[:4]) < LOSS_TOLERANCE
    ours, plain = (jobs.read_checkpoint(jobs.step_folder(run, 4)) for run in (tmp_path, eight_steps.folder))
    assert jobs.largest_difference(ours, plain) < TENSOR_TOLERANCE
