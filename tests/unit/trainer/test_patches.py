"""Each test shows the upstream behaviour that a patch works around. When one fails, its patch can go."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint
from torchtitan.config import JobConfig
from torchtitan.config.job_config import Profiling
from torchtitan.models.attention import ScaledDotProductAttentionWrapper
from torchtitan.models.llama3.infra import parallelize
from torchtitan.models.moe import utils as moe_utils
from torchtitan.models.qwen3.model.args import Qwen3ModelArgs
from torchtitan.tools import utils
from torchtitan.tools.profiling import maybe_enable_profiling
from torchtitan.tools.utils import has_cuda_capability
from torchtitan.train import Trainer

from tests.ranks import RankPool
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


@pytest.mark.skipif(has_cuda_capability(9, 0), reason="this GPU can group")
def test_qwen3_still_groups_its_experts_on_any_device():
    model_args = Qwen3ModelArgs()
    model_args.update_from_config(JobConfig())
    assert model_args.moe_args.use_grouped_mm
    patches.group_experts_only_on_hopper(model_args)
    assert not model_args.moe_args.use_grouped_mm


def sleeps_of_upstreams_loop():
    sleeps = []
    time.sleep = sleeps.append
    trainer = Trainer.__new__(Trainer)
    trainer.job_config, trainer.dataloader = JobConfig(), []
    trainer.step, trainer.checkpointer = trainer.job_config.training.steps, SimpleNamespace(load=lambda step: None)
    with patches.without_final_sleep():
        trainer.train()
    trainer.train()
    return sleeps


def order_tokens_by_expert(patched):
    if patched:
        patches.use_cpu()
    _, ordered, _, _ = moe_utils._permute(torch.arange(1.0, 5.0)[:, None], torch.tensor([1, 1, 1, 1]), 2, 2)
    return [value for value in ordered.flatten().tolist() if value]


@pytest.mark.skipif(torch.accelerator.is_available(), reason="it needs a machine with no GPU")
def test_upstream_still_ends_with_a_sleep_and_needs_its_triton_kernel_replaced():
    with contextlib.closing(RankPool(1)) as rank:  # `use_cpu` cannot be undone, so the pool is not a shared one.
        assert "driver" in str(rank.outcomes(order_tokens_by_expert, False)[0])
        assert rank.run(order_tokens_by_expert, True) == [[1, 3, 2, 4]]
        assert rank.run(sleeps_of_upstreams_loop) == [[2]]


def gradient_of_a_summed_input(wrap):
    model = nn.Linear(2, 2, bias=False)
    wrap(model, init_device_mesh("cpu", (2,)))
    model(torch.ones(2)).sum().backward()
    gradient = model.weight.grad
    return (gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient)[0, 0].item()


def upstreams_ddp(model, mesh):
    parallelize.apply_ddp(model, mesh, enable_compile=False)


def test_upstreams_ddp_still_averages_gradients_that_should_be_summed(ranks):
    assert ranks(2).run(gradient_of_a_summed_input, upstreams_ddp) == [1.0, 1.0]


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


def backward_through_recomputed_dropout(patched):
    mesh = init_device_mesh("cpu", (2,))
    weight = distribute_tensor(torch.ones(4, 4), mesh, [Replicate()]).requires_grad_()

    def layer(weight):
        rows = nn.functional.dropout(weight.to_local(), 0.5) * weight.to_local()
        return DTensor.from_local(rows, mesh, [Shard(0)]).redistribute(placements=[Replicate()]).square()

    compiled = torch.compile(partial(checkpoint, layer, use_reentrant=False), backend="aot_eager")
    with patches.compiling_with_meshes_last() if patched else contextlib.nullcontext():
        output = compiled(weight)
        output.sum().backward()
    own_rows = output.to_local().chunk(2)[dist.get_rank()]
    torch.testing.assert_close(weight.grad.to_local(), 4 * own_rows.detach())  # Each is 4 w**4, or was dropped.


def test_the_compiler_still_puts_random_states_behind_meshes(ranks):
    ranks(2).close()  # DTensor's caches must hold no mesh of an earlier compilation. A failure also starts new ranks.
    with pytest.raises(AssertionError, match=r"to be Tensors, got types.*DeviceMesh"):
        ranks(2).run(backward_through_recomputed_dropout, False)
    ranks(2).run(backward_through_recomputed_dropout, True)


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
    agent.set("exception_dump", "0")
    one, other = start_both(1)
    assert not one.check(["address"]) and not agent.check(["exception_dump"])
    other.set("address", "alive")
    assert one.get("address") == b"alive"
