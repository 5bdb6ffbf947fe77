"""Imported by a job under test. It writes out each pipeline pass's tokens and logits."""

import torch
from torchtitan.train import Trainer

_step = Trainer.forward_backward_step


def _recording_step(trainer, *, input_dict, labels, **more):
    logits = []
    last = trainer.model_parts[-1]
    hook = last.register_forward_hook(lambda module, inputs, output: logits.append(output.detach().cpu()))
    loss = _step(trainer, input_dict=input_dict, labels=labels, **more)
    hook.remove()
    if trainer.pp_has_last_stage:
        microbatches = len(labels) // trainer.job_config.parallelism.pipeline_parallel_microbatch_size
        seen = {
            "tokens": input_dict["input"].cpu(),
            "labels": labels.cpu(),
            "logits": torch.cat(logits[-microbatches:]),
        }
        torch.save(seen, f"batch-{trainer.step}.pt")
    return loss


Trainer.forward_backward_step = _recording_step
