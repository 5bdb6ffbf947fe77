"""Each way in which a hand-written step goes wrong comes out right, and a fault is raised on every rank."""

import copy
import gc
import os
import random
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

from stagewise import Checkpointer, ConfigError, LostRankError, Pipeline, StagewiseError
from tests.integration.stepping.oracle import (
    assert_close,
    assert_same_gradients,
    assert_same_step,
    padded,
    scored,
    tiny,
    whole,
    with_oracle,
)
from tests.ranks import RankDied

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def uneven_padding():
    assert_same_step(*with_oracle(tiny(), microbatches=2), padded([12, 12, 3, 4]))


def a_microbatch_with_no_label():
    batch = padded([12, 12, 3, 4])
    batch["labels"][2:] = -100
    assert_same_step(*with_oracle(tiny(), microbatches=2), batch)


def four_calls_before_the_optimizer():
    pipe, model = with_oracle(tiny(tie_word_embeddings=True))
    for seed in range(4):
        assert_same_step(pipe, model, padded([5 + seed, 3], seed))


def a_mask_and_positions():
    batch = padded([12, 7, 3], side="left")
    assert_same_step(*with_oracle(tiny()), batch | {"position_ids": 3 * batch["attention_mask"].cumsum(1)})


def clipping_by_the_whole_models_norm():
    pipe, model = with_oracle(tiny(tie_word_embeddings=True))
    assert_same_step(pipe, model, padded([6, 6]))
    assert_close(pipe.clip_grad_norm_(0.01), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01))
    assert_same_gradients(pipe, model)


def a_longer_batch_and_then_a_shorter_one_forward_only():
    pipe, model = with_oracle(tiny(attention_dropout=0.5).eval())
    assert_same_step(pipe, model, padded([12, 12]))
    assert_same_step(pipe, model, padded([15, 15]))
    batch, expected = padded([9, 9]), model(**padded([9, 9]))
    pipe.train()
    with torch.inference_mode():
        assert_close(pipe.predict(input_ids=batch["input_ids"]).logits, expected.logits.detach())
    assert_close(pipe.evaluate(**batch), expected.loss.detach())
    assert all(module.training for module in pipe.parts[0].modules())
    assert_same_gradients(pipe, model)


def no_trial_pass():
    pipe, calls = Pipeline(tiny(), microbatches=2, prove=False), []
    next(filter(None, pipe.parts[0].model.layers)).register_forward_hook(lambda *_: calls.append(None))
    for length in (5, 9):
        pipe.forward_backward(**padded([length] * 2))
        pipe.evaluate(**padded([length + 1] * 2))
    assert len(calls) == 8


def transformers_own_checkpointing():
    for reentrant in (False, True):
        model = tiny()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_same_step(*with_oracle(model, schedule="ZBVZeroBubble"), padded([6, 3, 5]))


def experts_in_bfloat16_over_float32_weights():
    class Products(TorchDispatchMode):
        dtypes = frozenset()

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.__name__.startswith(("_grouped_mm", "mm.")):
                self.dtypes |= {(func.__name__.partition(".")[0], args[1].dtype)}
            return func(*args, **(kwargs or {}))

    pipe, model = with_oracle(tiny("mixtral", **EXPERTS), mixed_precision=torch.bfloat16, prove=True)
    with Products() as products:
        loss = pipe.forward_backward(**padded([8, 6]))
    assert products.dtypes == {("_grouped_mm", torch.bfloat16), ("mm", torch.bfloat16)}
    assert all(weight.dtype == weight.grad.dtype == torch.float32 for weight in pipe.parameters())
    assert_close(loss, model(**padded([8, 6])).loss.detach(), bound=2e-2)


def the_callers_autocast():
    pipe, model = with_oracle(tiny(), microbatches=1)
    with torch.autocast("cpu", torch.bfloat16):
        expected, loss = model(**padded([8, 6]), use_cache=False).loss, pipe.forward_backward(**padded([8, 6]))
    expected.backward()
    assert_close(loss, expected.detach())
    assert_same_gradients(pipe, model)


def dropout_leaves_the_ranks_generators_alike():
    pipe = Pipeline(tiny(layers=3, attention_dropout=0.5))
    losses = {float(pipe.forward_backward(**padded([8, 6]))) for _ in range(3)}
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, torch.get_rng_state().tolist())
    assert len(losses) == 3 and states[0] == states[1]


@pytest.mark.parametrize(
    "case",
    [
        uneven_padding,
        a_microbatch_with_no_label,
        four_calls_before_the_optimizer,
        a_mask_and_positions,
        clipping_by_the_whole_models_norm,
        a_longer_batch_and_then_a_shorter_one_forward_only,
        no_trial_pass,
        transformers_own_checkpointing,
        experts_in_bfloat16_over_float32_weights,
        the_callers_autocast,
        dropout_leaves_the_ranks_generators_alike,
    ],
)
def test_two_stages_get_it_right(ranks, case):
    ranks(2).run(case)


def start_from_different_seeds():
    pipe = Pipeline(tiny(seed=dist.get_rank(), tie_word_embeddings=True), 2)
    return {name: whole(weight.detach()).tolist() for name, weight in pipe.named_parameters()}


def test_replicas_and_ties_start_equal_though_the_ranks_were_seeded_differently(ranks):
    first, its_replica, last, _ = ranks(4).run(start_from_different_seeds)
    expected = tiny(seed=0, tie_word_embeddings=True).state_dict()
    assert first == its_replica == {name: expected[name].tolist() for name in first}
    assert last["lm_head.weight"] == first["model.embed_tokens.weight"]


def one_replica_has_no_rows():
    pipe, model = with_oracle(tiny(), 2)
    batch = padded([7, 3, 5])
    expected = model(**batch).loss
    expected.backward()
    own = {key: value[: 3 * pipe.dp_rank] for key, value in batch.items()}
    assert_close(pipe.evaluate(**own), expected.detach())
    assert_close(pipe.forward_backward(**own), expected.detach())
    assert_same_gradients(pipe, model)


def with_tensor_parallelism():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "tp"))

    def parallelize(part):
        plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        for layer in filter(None, part.model.layers):
            parallelize_module(layer.mlp, mesh["tp"], plan)

    assert_same_step(*with_oracle(tiny(), mesh=mesh, parallelize=parallelize, prove=True), padded([7, 3, 5]))


def sharded_by_its_owner():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))

    def parallelize(part):
        for module in (*filter(None, part.model.layers), part):
            fully_shard(module, mesh=mesh["dp"])

    pipe, model = with_oracle(tiny(), mesh=mesh, parallelize=parallelize, prove=True)
    batches = [padded([7, 1, 5]), padded([4, 6], seed=1)]
    total = sum(map(scored, batches))
    sum(model(**batch, num_items_in_batch=total).loss for batch in batches).backward()
    pipe.forward_backward(**batches[pipe.dp_rank])
    assert_same_gradients(pipe, model)


@pytest.mark.parametrize("case", [one_replica_has_no_rows, with_tensor_parallelism, sharded_by_its_owner])
def test_two_stages_on_four_ranks_get_it_right(ranks, case):
    ranks(4).run(case)


def fail_and_go_on(fault):
    """Return the error. The next batch must come out right."""
    pipe, model = with_oracle(tiny(tie_word_embeddings=True), 2, prove=False)
    batch, is_faulty, calls = padded([7, 3, 5, 4]), dist.get_rank() == 3, []

    def fail(*_):
        calls.append(None)
        if len(calls) == 2 and is_faulty and fault == "forward":
            raise ZeroDivisionError("in a layer")

    next(filter(None, pipe.parts[0].model.layers)).register_forward_hook(fail)
    bad = {
        "forward": batch,
        "tokens": batch | {"input_ids": batch["input_ids"] + 100 * pipe.dp_rank},
        "no mask": {key: batch[key] for key in batch if key != "attention_mask" or not is_faulty},
        "other rows": padded([7, 3, 5, 4], seed=int(is_faulty)),
        "short labels": batch | {"labels": batch["labels"][:3]},
    }[fault]
    with pytest.raises(StagewiseError) as raised:
        pipe.forward_backward(**bad)
    pipe.parts[0].zero_grad()
    assert_same_step(pipe, model, batch)
    return str(raised.value)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("forward", "ZeroDivisionError: in a layer (on rank 3)"),
        ("tokens", "IndexError"),
        ("no mask", "Ranks 1 and 3 are stages of one model, and their batches differ in attention_mask"),
        ("other rows", "their batches differ in input_ids, labels"),
        ("short labels", "has 4 rows, and its labels has 3"),
    ],
)
def test_a_fault_is_raised_on_every_rank_and_the_pipeline_goes_on(ranks, fault, message):
    outcomes = ranks(4).run(fail_and_go_on, fault, timeout=60)  # Below the process group's.
    assert all(message in error for error in outcomes), outcomes


def lose_the_last_stage():
    pipe = Pipeline(tiny(), prove=False)
    if dist.get_rank() == 2:
        pipe.parts[0].lm_head.register_forward_hook(lambda *_: os._exit(1))
    pipe.forward_backward(**padded([7, 3, 5]))


def test_a_rank_that_dies_in_a_step_is_an_error_on_the_others(ranks):
    outcomes = ranks(3).outcomes(lose_the_last_stage, timeout=60)
    assert [type(outcome) for outcome in outcomes] == [LostRankError, LostRankError, RankDied]


def freeze_the_first_stage():
    pipe = Pipeline(tiny(), prove=False)
    if dist.get_rank() == 0:
        pipe.parts[0].model.embed_tokens.register_forward_hook(lambda *_: time.sleep(3))
    else:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
    pipe.forward_backward(**padded([7]))


def test_a_rank_that_sends_nothing_within_the_jobs_timeout_is_named(ranks):
    first, second = ranks(2).outcomes(freeze_the_first_stage)
    ranks(2).close()
    assert isinstance(first, LostRankError) and "rank 0 has sent nothing for 1 s" in str(second)


def leave_the_models_loss_unused(name):
    def by_rows(output, batch):
        return output.logits.square().mean()

    def unshifted(output, batch):
        return torch.nn.functional.cross_entropy(output.logits.transpose(1, 2), batch["labels"])

    def scaled(output, batch):
        return 2 * output.loss

    loss = {"by rows": by_rows, "unshifted": unshifted, "scaled": scaled, "as it is": lambda out, _: out.loss}[name]
    pipe, model = with_oracle(tiny(), 2, loss=loss, microbatches=2)
    batch = padded([12, 12, 3, 4])
    expected = loss(model(**batch, use_cache=False), batch)
    expected.backward()
    assert_close(pipe.forward_backward(**batch), expected.detach())
    assert_same_gradients(pipe, model)


@pytest.mark.parametrize("name", ["by rows", "unshifted", "scaled", "as it is"])
def test_the_models_own_loss_decides_the_weights_only_if_the_loss_function_uses_it(ranks, name):
    ranks(2).run(leave_the_models_loss_unused, name)


def weigh_by_different_rules():
    def loss(output, batch):
        targets = batch["targets"].masked_fill(batch["attention_mask"] == 0, -100)
        return torch.nn.functional.cross_entropy(output.logits.transpose(1, 2), targets)

    pipe = Pipeline(tiny(), 1, loss=loss)
    batch = padded([6, 6 - 4 * pipe.dp_rank])
    del batch["labels"]
    with pytest.raises(ConfigError, match="Pass count="):
        pipe.forward_backward(**batch, targets=batch["input_ids"])


def test_replicas_that_would_count_differently_are_refused(ranks):
    ranks(2).run(weigh_by_different_rules)


def call_differently():
    pipe = Pipeline(tiny())
    with pytest.raises(ConfigError, match="Make the same calls"):
        (pipe.evaluate if dist.get_rank() else pipe.forward_backward)(**padded([4]))


def test_ranks_that_make_different_calls_are_refused(ranks):
    ranks(2).run(call_differently)


def train_and_resume(folder):
    with torch.device("meta"):
        empty = tiny(tie_word_embeddings=True)
    model = tiny(tie_word_embeddings=True)
    reference = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step, (start, pp_degree) in enumerate([(copy.deepcopy(model), 4), (empty, 2)], 1):
        pipe = Pipeline(start, pp_degree)
        optimizer = torch.optim.SGD(pipe.parameters(), lr=0.1, momentum=0.9)
        with Checkpointer(folder, model=pipe, optimizer=optimizer) as checkpoints:
            checkpoints.resume()
            assert_same_step(pipe, model, padded([7, 3], step))
            for each in (optimizer, reference):
                each.step()
                each.zero_grad()
            checkpoints.save(step)
    for name, weight in pipe.named_parameters():
        assert_close(weight.detach(), model.get_parameter(name).detach(), name=name)


def test_a_pipeline_is_saved_and_resumed_under_another_layout_with_no_layout_given(ranks, tmp_path):
    ranks(4).run(train_and_resume, tmp_path)


def growth_over_random_shapes(steps):
    pipe, draw, sizes = Pipeline(tiny(layers=2), microbatches=2), random.Random(0), []
    pipe.forward_backward(**padded([96] * 6))
    for step in range(steps + 20):
        batch = padded([draw.randint(2, 96) for _ in range(draw.randint(1, 6))], step)
        (pipe.evaluate if step % 5 == 4 else pipe.forward_backward)(**batch)
        if step in (19, steps + 19):
            gc.collect()
            tensors = sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())
            sizes.append((tensors, psutil.Process().memory_info().rss))
    return [after - before for before, after in zip(*sizes, strict=True)]


@pytest.mark.nightly
def test_memory_is_flat_over_200_steps_of_random_shapes(ranks):
    growth = ranks(2).run(growth_over_random_shapes, 200)
    assert all(tensors == 0 and resident < 4 * 2**20 for tensors, resident in growth), growth
