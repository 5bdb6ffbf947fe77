import copy
import json
import re

import torch
from torchtitan.models.llama3 import Transformer, llama3_args

from tests import fork_server
from tests.integration.training import jobs
from torchtitan.stagewise.config import load_config
from torchtitan.stagewise.data import build_dataloader, build_tokenizer

STOCK_READER = """
import json, sys, torch
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
for name in ["stagewise", *(name for name in sys.modules if name.startswith("torchtitan"))]:
    sys.modules[name] = None
dcp_to_torch_save(sys.argv[1], sys.argv[2])
print(FileSystemReader(sys.argv[1]).read_metadata().storage_meta.modules[0])
"""


def unsplit_model():
    return Transformer(copy.deepcopy(llama3_args["debugmodel"]))


def test_the_first_rank_shows_the_stages_a_falling_loss_and_each_save(eight_steps):
    output = eight_steps.output
    assert re.search(r"1 +1 +layers\.\{3\.\.5\}, norm, output +3,081,984 +12\.3 MB", output)
    losses = [float(loss) for loss in re.findall(r"^\[rank0\].* loss: +(\S+)", output, re.MULTILINE)]
    assert len(losses) == 8 and 0 < losses[-1] < losses[0] - 0.5
    assert re.search(r"Saved \S+step-8: 230 tensors, 74\.5 MB \(per rank: 37\.2 MB, 37\.2 MB\) in [0-9.]+ s", output)
    assert not re.search(r"(?i)mfu|memory|warning|\[rank1\]", output), output


def test_tensorboard_gets_the_training_and_save_figures_and_none_of_a_gpu(eight_steps):
    tags = set(jobs.curve(eight_steps.folder, tag=None))
    assert {jobs.LOSS, "grad_norm", "lr", "throughput(tps)", "checkpoint/save(s)", "checkpoint/blocked(s)"} <= tags
    assert not [tag for tag in tags if "memory" in tag or "mfu" in tag]


def test_stock_dcp_without_our_package_finds_every_tensor_both_moments_and_the_layout(eight_steps, tmp_path):
    command = ["-c", STOCK_READER, jobs.step_folder(eight_steps.folder, 8), tmp_path / "all.pt"]
    recorded = json.loads(fork_server.run(*command, check=True, cwd=tmp_path).stdout)["stagewise"]
    state = torch.load(tmp_path / "all.pt")
    for name, tensor in unsplit_model().state_dict().items():
        assert state[name].shape == tensor.shape
        for moment in ("exp_avg", "exp_avg_sq"):
            saved = state["optimizer"][f"state.{name}.{moment}"]
            assert saved.shape == tensor.shape and saved.any()
    second = {"index": 1, "rank": 1, "modules": ["layers.3", "layers.4", "layers.5", "norm", "output"]}
    assert recorded["layout"]["stages"][1] == second


def test_a_finished_run_extended_from_4_to_8_steps_is_bit_identical_to_an_unbroken_one(eight_steps, tmp_path):
    jobs.train(tmp_path, "--training.steps 4")
    assert "Resumed step 4 " in jobs.train(tmp_path, "--training.steps 8")
    jobs.assert_identical(*(jobs.read_checkpoint(jobs.step_folder(run, 8)) for run in (tmp_path, eight_steps.folder)))


def test_two_stages_follow_a_plain_training_loop_from_the_seed_checkpoint(eight_steps, tmp_path):
    jobs.train(tmp_path, "--checkpoint.create_seed_checkpoint --parallelism.pipeline_parallel_degree 1")
    model = unsplit_model()
    model.load_state_dict(jobs.read_checkpoint(jobs.step_folder(tmp_path, 0)))
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1)
    config = load_config([])
    batches = build_dataloader(1, 0, build_tokenizer(config), config)
    losses, norms = [], []
    for step, (inputs, labels) in zip(range(1, 9), batches, strict=False):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs["input"]).flatten(0, 1), labels.flatten())
        loss.backward()
        losses.append((step, loss.item()))
        norms.append((step, torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()))
        optimizer.param_groups[0]["lr"] = 8e-4 * min(1, step / 2)
        optimizer.step()

    assert jobs.curve_difference(jobs.curve(eight_steps.folder), losses) < 1e-5
    assert jobs.curve_difference(jobs.curve(eight_steps.folder, "grad_norm"), norms) < 1e-5
    saved = jobs.read_checkpoint(jobs.step_folder(eight_steps.folder, 8))
    assert jobs.largest_difference({name: saved[name] for name in model.state_dict()}, model.state_dict()) < 1e-4


def test_another_models_checkpoint_is_refused_with_one_message_and_left_untouched(finished_run):
    def files():
        return {path: path.read_bytes() for path in (finished_run / "outputs").glob("checkpoint/step-*/*")}

    before = files()
    output = jobs.train(finished_run, "--model.name llama2", status=1)
    assert output.count("does not fit this model") == 1 and "layers.{6..7}.*" in output
    assert "Traceback" not in output
    assert files() == before


def test_settings_made_for_a_gpu_leave_a_trace_or_a_warning_on_the_cpu(tmp_path, narrow_steps):
    profiling = "--profiling.enable_profiling --profiling.profile_freq 4 --profiling.enable_memory_snapshot"
    memory = "--training.enable_cpu_offload --training.gc_debug"
    output = jobs.train(tmp_path, f"{jobs.NARROW} --training.steps 4 {profiling} {memory}")
    assert "profiling.enable_memory_snapshot" in output and "training.enable_cpu_offload" in output
    assert "aten::" in (tmp_path / "outputs/profile_traces/iteration_4/rank1_trace.json").read_text()
    assert jobs.curve(tmp_path) == jobs.curve(narrow_steps.folder)[:4]
