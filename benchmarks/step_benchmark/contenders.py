"""Ways to take one training step on two ranks. Each is built from a model, and its step returns the loss or NaN."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from stagewise import Pipeline
from step_benchmark.workload import LAYERS, Batch

Step = Callable[[], float]
MICROBATCHES = 8


def _with_optimizer(parameters: Iterable[nn.Parameter], forward_backward: Step) -> Step:
    """The gradients and the moments exist from the start, so that they count as state for every contender."""
    optimizer = torch.optim.AdamW(parameters := list(parameters), lr=1e-5, weight_decay=0.0, fused=True)
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()

    def step() -> float:
        loss = forward_backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        return loss

    return step


def stagewise(model: Any, batch: Batch, **options: Any) -> Step:
    pipe = Pipeline(model, **options)
    return _with_optimizer(pipe.parameters(), lambda: float(pipe.forward_backward(**batch)))


class _Layer(nn.Module):
    """It takes no mask, which rows that are padded on the right do not need."""

    def __init__(self, model: Any, number: int) -> None:
        super().__init__()
        self.layer, self.rotary = model.model.layers[number], model.model.rotary_emb

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.layer(hidden, position_embeddings=self.rotary(hidden, torch.arange(hidden.shape[1])[None]))


def _in_sequence(model: Any) -> list[nn.Module]:
    layers = [_Layer(model, number) for number in range(LAYERS)]
    return [model.model.embed_tokens, *layers, model.model.norm, model.lm_head]


def _targets_and_loss(batch: Batch) -> tuple[torch.Tensor, Callable[..., torch.Tensor]]:
    """The loss of some rows is their share of the whole batch's."""
    targets = nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    count = int((targets != -100).sum())

    def loss(logits: torch.Tensor, its_targets: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(logits.flatten(0, 1), its_targets.flatten(), reduction="sum") / count

    return targets, loss


def torch_1f1b(model: Any, batch: Batch, cut: int, microbatches: int = MICROBATCHES) -> Step:
    """A hand-written split with ``cut`` layers on the first stage."""
    modules, rank = _in_sequence(model), dist.get_rank()
    part = nn.Sequential(*(modules[1 + cut :] if rank else modules[: 1 + cut]))
    targets, loss = _targets_and_loss(batch)
    schedule = Schedule1F1B(PipelineStage(part, rank, 2, torch.device("cpu")), microbatches, loss, scale_grads=False)

    def forward_backward() -> float:
        if rank == 0:
            schedule.step(batch["input_ids"])
            return torch.nan
        losses: list[torch.Tensor] = []
        schedule.step(target=targets, losses=losses, return_outputs=False)
        return float(torch.stack(losses).detach().sum())

    return _with_optimizer(part.parameters(), forward_backward)


def fsdp2(model: Any, batch: Batch) -> Step:
    """Each rank takes half the rows in one pass, cut to the longest of them, and gathers each weight once."""
    for module in (*model.model.layers, model):
        fully_shard(module, reshard_after_forward=False)
    for module in filter(lambda each: isinstance(each, FSDPModule), model.modules()):
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
    targets, loss = _targets_and_loss(batch)
    rows = slice(dist.get_rank(), None, 2)
    own = rows, slice(int(batch["attention_mask"][rows].sum(1).max()))

    def forward_backward() -> float:
        share = loss(model(batch["input_ids"][own]).logits, targets[own])
        share.backward()
        dist.all_reduce(share := share.detach())
        return float(share)

    return _with_optimizer(model.parameters(), forward_backward)


def deepspeed_pipeline(model: Any, batch: Batch) -> Step:
    """With its default partition, by parameters."""
    import deepspeed

    deepspeed.init_distributed("gloo")
    targets, loss = _targets_and_loss(batch)
    module = deepspeed.PipelineModule(_in_sequence(model), 2, loss_fn=lambda *given: MICROBATCHES * loss(*given))
    size = len(targets) // MICROBATCHES
    config = {"train_batch_size": len(targets), "train_micro_batch_size_per_gpu": size, "gradient_clipping": 0.0}
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-5, fused=True)
    engine = deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]
    return lambda: float(engine.train_batch(zip(batch["input_ids"].split(size), targets.split(size), strict=True)))
