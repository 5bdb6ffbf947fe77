"""A loop that goes on with the nodes that are left, and takes new ones in. Run the same command on every node:

TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --nnodes 3:4 --max-restarts 100 --rdzv-backend c10d \
    --rdzv-endpoint first-node:29500 --rdzv-id my-job elastic_loop.py --local-folder /nvme/job

Without that variable, torchrun ends the job when a new node joins.
"""

import argparse
import os
import sys
from datetime import timedelta
from pydoc_data.topics import topics

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from stagewise import Checkpointer, Pipeline, SaveSchedule, Watchdog

TEXT = torch.tensor(list("".join(topics.values()).encode()))


def build_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes))


def batch_of(step):
    """The global batch follows from the step alone, so that no number of ranks changes the samples."""
    starts = torch.randint(len(TEXT) - 32, (8, 1), generator=torch.Generator().manual_seed(step))
    return TEXT[starts + torch.arange(32)]


def train(steps, stages, local_folder, timeout):
    """Returns whether the last step was reached."""
    ranks = int(os.environ["WORLD_SIZE"])
    pipe = Pipeline(build_model(), stages if ranks % stages == 0 else ranks)  # Fewer replicas first, then other stages.
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=1e-3)
    with (
        Watchdog(timedelta(seconds=timeout)) as watchdog,
        SaveSchedule(every_steps=500, snapshot_every_steps=2) as schedule,
        Checkpointer("outputs/elastic", model=pipe, optimizer=optimizer, local_folder=local_folder, keep=2) as run,
    ):
        resumed = run.resume()
        done = resumed.step if resumed else 0
        print(f"{pipe.layout.pp_degree} stages x {pipe.dp_degree} replicas, from step {done}")
        for step in range(done + 1, steps + 1):
            with watchdog.step():
                tokens = batch_of(step)[pipe.dp_rank :: pipe.dp_degree]  # The replicas' shares need not be equal.
                loss = pipe.forward_backward(input_ids=tokens, labels=tokens)
                optimizer.step()
                optimizer.zero_grad()
            print(f"step {step}: loss {loss:.4f}")
            decision = schedule.decide(step)
            if decision.save or step == steps:
                run.save(step)
            elif decision.snapshot:
                run.snapshot(step)
            if decision.stop and step < steps:  # torchrun sends SIGTERM when a node joins.
                return False
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--stages", type=int, default=4)
    parser.add_argument("--local-folder", default="outputs/local")
    parser.add_argument("--timeout", type=float, default=100, help="The seconds within which a frozen rank is noticed.")
    # After a status of 0, this node's torchrun would take the job for finished, and not start it again.
    sys.exit(0 if train(**vars(parser.parse_args())) else 1)
