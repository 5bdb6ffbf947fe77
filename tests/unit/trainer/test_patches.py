"""Each test shows the upstream behaviour that a patch works around. When one fails, its patch can go."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._functorch import partitioners
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.elastic.agent.server import SimpleElasticAgent
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torchtitan.components.validate import Validator
from torchtitan.config.job_config import Profiling
from torchtitan.models.attention import ScaledDotProductAttentionWrapper
from torchtitan.models.llama3.infra import parallelize
from torchtitan.models.moe import utils as moe_utils
from torchtitan.models.qwen3.model.args import Qwen3ModelArgs
from torchtitan.tools import utils
from torchtitan.tools.profiling import maybe_enable_profiling
from torchtitan.train import Trainer

from torchtitan.stagewise import patches
from torchtitan.stagewise.patches.restarts import fresh_store


@pytest.mark.skipif(torch.accelerator.is_available(), reason="it needs a machine with no GPU")
def test_upstream_still_picks_cuda_on_a_machine_without_one():
    assert utils.get_device_info()[0] == "cuda"


def test_histc_still_takes_no_integers_on_the_cpu():
    values, bins = torch.tensor([0, 2, 2]), {"bins": 3, "min": 0, "max": 3}
    with pytest.raises(NotImplementedError):
        torch.histc(values, **bins)
    assert patches.cpu_training._integer_histc(values, **bins).tolist() == [1, 0, 2]


@pytest.mark.skipif(torch.accelerator.is_available(), reason="it needs a machine with no GPU")
def test_upstreams_profiler_still_fails_without_a_gpu(ranks, tmp_path):
    assert all("ProfilerActivity" in str(outcome) for outcome in ranks(2).outcomes(profile_nothing, tmp_path))


def profile_nothing(folder):
    with maybe_enable_profiling(Profiling(enable_profiling=True), base_folder=str(folder)):
        pass


def test_qwen3_still_groups_its_experts_on_any_device():
    assert "use_grouped_mm" not in inspect.getsource(Qwen3ModelArgs.update_from_config)
    assert Qwen3ModelArgs().moe_args.use_grouped_mm


def test_torchruns_agent_still_restarts_after_any_failure():
    assert "if self._remaining_restarts > 0:" in inspect.getsource(SimpleElasticAgent._invoke_run)


def test_upstreams_trainer_and_validator_still_take_no_parts():
    assert list(inspect.signature(Trainer.__init__).parameters) == ["self", "job_config"]
    assert "CheckpointManager(" in inspect.getsource(Trainer.__init__)
    assert "build_text_validation_dataloader(" in inspect.getsource(Validator.__init__)


def test_upstreams_loop_still_clips_inside_the_step_and_sleeps_at_the_end():
    assert "dist_utils.clip_grad_norm_(" in inspect.getsource(Trainer.train_step)
    assert "time.sleep(2)" in inspect.getsource(Trainer.train)


def gradient_of_a_summed_input(wrap):
    model = nn.Linear(2, 2, bias=False)
    wrap(model, init_device_mesh("cpu", (2,)))
    model(torch.ones(2)).sum().backward()
    gradient = model.weight.grad
    return (gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient)[0, 0].item()


def upstreams_ddp(model, mesh):
    parallelize.apply_ddp(model, mesh, enable_compile=False)


def upstreams_fsdp(model, mesh):
    parallelize.disable_fsdp_gradient_division(fully_shard(model, mesh=mesh))


def patched_fsdp(model, mesh):
    upstreams_fsdp(model, mesh)
    patches.sum_fsdp_gradients_plainly(model)


def test_upstreams_ddp_still_averages_gradients_that_should_be_summed(ranks):
    assert ranks(2).run(gradient_of_a_summed_input, upstreams_ddp) == [1.0, 1.0]


def test_upstreams_fsdp_still_fails_on_gloo(ranks):
    assert ranks(2).run(gradient_of_a_summed_input, patched_fsdp) == [2.0, 2.0]
    with pytest.raises(RuntimeError, match="PREMUL_SUM"):
        ranks(2).run(gradient_of_a_summed_input, upstreams_fsdp)


def attend_to_sharded_heads(patched):
    attention = ScaledDotProductAttentionWrapper()
    if patched:
        patches.attend_to_sharded_heads_on_cpu(attention)
    torch.manual_seed(0)
    whole = torch.randn(1, 2, 4, 8)
    heads = distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(1)])
    expected = nn.functional.scaled_dot_product_attention(whole, whole, whole, is_causal=True)
    torch.testing.assert_close(attention(heads, heads, heads).full_tensor(), expected)


def test_the_cpus_fused_attention_still_takes_no_dtensors(ranks):
    ranks(2).run(attend_to_sharded_heads, True)
    assert all(
        isinstance(outcome, NotImplementedError) for outcome in ranks(2).outcomes(attend_to_sharded_heads, False)
    )


def cache_key_of_a_shard():
    return distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)])._stable_hash_for_caching()


def test_the_compile_cache_still_takes_one_ranks_shard_for_anothers(ranks):
    assert len(set(ranks(2).run(cache_key_of_a_shard))) == 1


def backward_through_a_compiled_layer(patched):
    part, mesh = nn.ModuleDict({"tok_embeddings": nn.Embedding(4, 2)}), init_device_mesh("cpu", (2,))
    parallelize_module(part.tok_embeddings, mesh, RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(0)))
    if patched:
        patches.finish_embedding_before_compiled_layers(part)
    torch.compile(nn.Tanh(), backend="aot_eager")(part.tok_embeddings(torch.arange(4))).sum().backward()
    weight = part.tok_embeddings.weight
    torch.testing.assert_close(weight.grad.full_tensor(), weight.full_tensor().cosh() ** -2)


def test_a_compiled_layer_still_cannot_follow_a_collective_in_flight(ranks):
    ranks(2).run(backward_through_a_compiled_layer, True)
    with pytest.raises((AttributeError, RuntimeError), match=r"_local_tensor|does not require grad"):
        ranks(2).run(backward_through_a_compiled_layer, False)


def test_the_compiler_still_puts_random_states_behind_meshes():
    assert "len(fw_outputs) - num_sym_nodes\n" in inspect.getsource(partitioners.functionalize_rng_ops)


def test_upstream_still_orders_the_experts_tokens_with_triton_on_any_device():
    assert "use_cpu" not in inspect.getsource(moe_utils)


def forwards_counted_in_one_step(stage_class):
    norm = nn.BatchNorm1d(2)
    schedule = ScheduleGPipe(stage_class(norm, dist.get_rank(), 2, torch.device("cpu")), 2, loss_fn=nn.MSELoss())
    schedule.step(torch.randn(4, 2)) if dist.get_rank() == 0 else schedule.step(target=torch.zeros(4, 2))
    return norm.num_batches_tracked.item()


def test_a_stages_trial_forward_still_changes_buffers(ranks):
    assert ranks(2).run(forwards_counted_in_one_step, PipelineStage) == [3, 3]
    assert ranks(2).run(forwards_counted_in_one_step, patches.BufferKeepingStage) == [2, 2]


def test_torchruns_store_still_keeps_the_keys_of_an_earlier_start(monkeypatch):
    agent = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": agent.port, "TORCHELASTIC_USE_AGENT_STORE": True}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))

    def connect(rank, restarts):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restarts))
        return next(dist.rendezvous("env://", rank, 2))[0]

    def start_both(restarts):
        stores = [connect(rank, restarts) for rank in (0, 1)]
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda rank: fresh_store(stores[rank], rank, 2, timedelta(seconds=30)), (1, 0)))

    connect(0, restarts=0).set("address", "dead")
    assert connect(0, restarts=1).check(["address"])

    start_both(0)[0].set("address", "dead")
    one, other = start_both(1)
    assert not one.check(["address"])
    other.set("address", "alive")
    assert one.get("address") == b"alive"
