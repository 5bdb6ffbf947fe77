"""Imported by a job under test. It registers a Llama with an optimizer, a converter and a compiler of its own."""

import dataclasses

import torch
from torchtitan.components.optimizer import OptimizersContainer
from torchtitan.protocols.model_converter import register_model_converter
from torchtitan.protocols.train_spec import get_train_spec, register_train_spec


def build_optimizers(parts, settings, parallel_dims, ft_manager=None):
    return OptimizersContainer(parts, getattr(torch.optim, settings.name), {"lr": settings.lr, "momentum": 0.9})


class FreezeNorms:
    def __init__(self, job_config, parallel_dims):
        pass

    def convert(self, model):
        model.norm.requires_grad_(False)

    def post_optimizer_hook(self, model):
        pass


register_train_spec("mine", dataclasses.replace(get_train_spec("llama3"), build_optimizers_fn=build_optimizers))
register_model_converter(FreezeNorms, "freeze_norms")
torch._dynamo.register_backend(lambda graph, inputs: graph.forward, name="as_traced")
