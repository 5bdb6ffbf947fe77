"""Imported by a job under test. It writes out each step's tokens and logits."""

import torch

from torchtitan.stagewise.trainer import StagewiseTrainer

_step = StagewiseTrainer.train_step


def _recording_step(trainer, batches):
    inputs, labels = batch = next(batches)
    logits, last = [], trainer.model_parts[-1]
    hook = last.register_forward_hook(lambda module, inputs, output: logits.append(output))
    _step(trainer, iter([batch]))
    hook.remove()
    if trainer.layout.stages[-1].rank == torch.distributed.get_rank():
        logits = torch.cat([getattr(output, "logits", output).detach().cpu() for output in logits])
        torch.save({"tokens": inputs["input"], "labels": labels, "logits": logits}, f"batch-{trainer.step}.pt")


StagewiseTrainer.train_step = _recording_step
