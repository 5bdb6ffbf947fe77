"""Stages on real ranks, under the schedules of torch.distributed.pipelining, against the unsplit model."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed import pipelining
from torch.distributed.pipelining.schedules import PipelineScheduleSingle

import stagewise
from stagewise import TiedWeights, plan_stages, split_model
from stagewise.checkpoint import Collectives
from tests.cases import case
from tests.unit.pipeline.models import from_transformers, tokens
from tests.unit.pipeline.test_running import PaddingFromTokens, Pooled
from tests.unit.pipeline.test_shared_state import PerLayerInputs

SCHEDULES = [name for name in pipelining.__all__ if name.startswith("Schedule")]
MICROBATCHES = 4


def build(name):
    torch.manual_seed(0)
    if name == "distilgpt2":
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    if name == "sharing":
        return PerLayerInputs()
    if name == "masked":
        return from_transformers("llama")
    if name in ("pooled", "padded"):
        return Pooled() if name == "pooled" else PaddingFromTokens(tied=True)
    return from_transformers(name, tie_word_embeddings=name != "llama")


def loss_fn(logits, targets):
    targets = targets if logits.ndim == 3 else targets[:, 0]
    return torch.nn.functional.cross_entropy(logits.flatten(0, -2), targets.flatten())


def relative(actual, expected):
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).item()


class StageWithoutSelfSends(pipelining.PipelineStage):
    """torch 2.11 opens a connection to both neighbours of a stage, and at the turn of a V one is on the same rank.

    gloo cannot send to its own rank, so there the V schedules of that torch fail for any module.
    """

    def _get_init_p2p_neighbors_ops(self):
        return [op for op in super()._get_init_p2p_neighbors_ops() if op.group_peer != self.group_rank]


def make_schedule(name, model):
    kind, rank = getattr(pipelining, name), dist.get_rank()
    single = issubclass(kind, PipelineScheduleSingle)
    layout = plan_stages(model, 2, num_stages=2 if single else 4, placement="v" if "V" in name else "loop")
    parts = split_model(model, layout, rank)
    stage_class = StageWithoutSelfSends if "V" in name and torch.__version__ < "2.13" else pipelining.PipelineStage
    stages = [
        stage_class(part, stage.index, len(layout.stages), torch.device("cpu"))
        for part, stage in zip(parts, layout.stages_on(rank), strict=True)
    ]
    return layout, parts, kind(stages[0] if single else stages, MICROBATCHES, loss_fn=loss_fn)


def train_both_ways(name, schedule_name, steps, folder=None):
    """Return the largest relative error in any loss, gradient norm or parameter's gradient."""
    model = build(name)
    whole = copy.deepcopy(model)
    layout, parts, schedule = make_schedule(schedule_name, model)
    del model
    ties = TiedWeights(parts, layout)
    optimizer = torch.optim.SGD([p for part in parts for p in part.parameters()], lr=0.01)
    whole_optimizer = torch.optim.SGD(whole.parameters(), lr=0.01)
    errors = {"loss": 0.0, "norm": 0.0, "gradient": 0.0}
    for step in range(steps):
        inputs, targets = tokens(MICROBATCHES, 6, seed=step), tokens(MICROBATCHES, 6, seed=100 + step)
        expected, losses = [], []
        keywords = {"attention_mask": (inputs % 4 > 0).long()} if name == "masked" else {}
        for row, (x, y) in enumerate(zip(inputs.chunk(MICROBATCHES), targets.chunk(MICROBATCHES), strict=True)):
            output = whole(x, **{key: value[row : row + 1] for key, value in keywords.items()})
            expected.append(loss_fn(getattr(output, "logits", output), y))
            (expected[-1] / MICROBATCHES).backward()
        first, last = (layout.stages[end].rank == dist.get_rank() for end in (0, -1))
        schedule.step(*[inputs] * first, target=targets if last else None, losses=losses, **keywords)
        ties.sum_gradients()
        norm, expected_norm = ties.clip_grad_norm_(0.5), torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.5)
        assert len(losses) == MICROBATCHES * last
        found = {
            "loss": map(relative, losses, expected),
            "norm": [relative(norm, expected_norm)],
            "gradient": [relative(p.grad, whole.get_parameter(n).grad) for q in parts for n, p in q.named_parameters()],
        }
        errors = {what: max([errors[what], *found[what]]) for what in errors}
        for each in (optimizer, whole_optimizer):
            each.step()
            each.zero_grad()
    if folder:
        stagewise.save(folder, model=parts, layout=layout)
        state = {key: value.zero_() for key, value in whole.state_dict().items()}
        dcp.load(state, checkpoint_id=folder, no_dist=True)
        for part in parts:
            assert all(torch.equal(value, whole.state_dict()[key]) for key, value in part.state_dict().items())
    return errors


def train_or_hang_up(*arguments):
    try:
        return train_both_ways(*arguments)
    finally:
        Collectives().disconnect()


def assert_close(errors_by_rank):
    print(errors_by_rank)
    assert all(error < 1e-5 for errors in errors_by_rank for error in errors.values())


def models_under_each_schedule():
    for name, schedule in itertools.product(["qwen3", "gpt2", "pooled", "padded", "masked"], SCHEDULES):
        yield case(name, schedule, in_ci=name == "qwen3" or schedule in ("Schedule1F1B", "ScheduleZBVZeroBubble"))


@pytest.mark.parametrize(("name", "schedule"), list(models_under_each_schedule()))
def test_every_schedule_trains_as_the_unsplit_model_does(ranks, name, schedule):
    assert_close(ranks(2).run(train_both_ways, name, schedule, 2))


@pytest.mark.parametrize("schedule", ["Schedule1F1B", "ScheduleInterleaved1F1B", "ScheduleZBVZeroBubble"])
def test_state_that_layers_share_crosses_between_ranks_and_its_gradient_comes_back(ranks, schedule):
    if schedule == "ScheduleZBVZeroBubble" and torch.__version__ < "2.13":  # It would miscount a norm's gradient.
        refusal = ranks(2).outcomes(train_or_hang_up, "sharing", schedule, 2)
        ranks(2).close()
        assert any("uses a weight twice" in str(outcome) for outcome in refusal)
    else:
        assert_close(ranks(2).run(train_both_ways, "sharing", schedule, 2))


@pytest.mark.parametrize("name", ["llama", case("distilgpt2", in_ci=False)])
def test_three_steps_match_and_stock_dcp_loads_the_result_into_the_unsplit_model(ranks, name, tmp_path):
    assert_close(ranks(2).run(train_both_ways, name, "Schedule1F1B", 3, tmp_path / "checkpoint", timeout=300))
