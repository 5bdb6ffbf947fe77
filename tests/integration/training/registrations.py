"""Imported by a job under test. It registers a Llama with its own optimizer, tokenizer, converter and compiler."""

import dataclasses

import torch
from torchtitan.components.optimizer import OptimizersContainer
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.protocols.model_converter import register_model_converter
from torchtitan.protocols.train_spec import get_train_spec, register_train_spec

import tests.integration.training.small_models  # noqa: F401 (A job has only one custom import.)


def build_optimizers(parts, settings, parallel_dims, ft_manager=None):
    return OptimizersContainer(parts, getattr(torch.optim, settings.name), {"lr": settings.lr, "momentum": 0.9})


class Bytes(BaseTokenizer):
    def encode(self, text, add_bos=False, add_eos=False):
        return [*text.encode(), *[256] * add_eos]

    def decode(self, tokens):
        return bytes(token for token in tokens if token < 256).decode()

    def get_vocab_size(self):
        return 257


class FreezeNorms:
    def __init__(self, job_config, parallel_dims):
        pass

    def convert(self, model):
        model.norm.requires_grad_(False)

    def post_optimizer_hook(self, model):
        pass


parts = {"build_optimizers_fn": build_optimizers, "build_tokenizer_fn": lambda config: Bytes()}
register_train_spec("mine", dataclasses.replace(get_train_spec("llama3"), **parts))
register_model_converter(FreezeNorms, "freeze_norms")
torch._dynamo.register_backend(lambda graph, inputs: graph.forward, name="as_traced")
