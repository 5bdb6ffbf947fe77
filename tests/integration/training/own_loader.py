"""Imported by a job under test. It registers a Llama with a data loader whose position is one rank's."""

import dataclasses

import torch
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.protocols.train_spec import get_train_spec, register_train_spec

import tests.integration.training.small_models  # noqa: F401 (A job has only one custom import.)


class Counting(BaseDataLoader):
    def __init__(self, job_config, **_):
        self.shape, self.batches = (job_config.training.local_batch_size, job_config.training.seq_len), 0

    def __iter__(self):
        while True:
            self.batches += 1
            tokens = torch.full(self.shape, self.batches)
            yield {"input": tokens}, tokens

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state.get("batches", 0)


register_train_spec("counting", dataclasses.replace(get_train_spec("llama3"), build_dataloader_fn=Counting))
