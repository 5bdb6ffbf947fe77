"""Tiny models, batches, and the comparison of a pipeline's gradients with those of the unsplit model."""

import copy

import torch
import transformers
from torch.distributed.tensor import DTensor

from stagewise import Pipeline

VOCAB = 37


def tiny(family="llama", auto=transformers.AutoModelForCausalLM, seed=0, layers=4, **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2, "head_dim": 8}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=VOCAB, num_hidden_layers=layers, **(sizes | special | settings)
    )
    torch.manual_seed(seed)
    return auto.from_config(config).train()


def padded(lengths, seed=0, side="right", width=None):
    """A collator's batch of rows with these numbers of tokens."""
    width = width or max(lengths)
    tokens = torch.randint(3, VOCAB, (len(lengths), width), generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    mask = mask if side == "right" else mask.flip(1)
    return {"input_ids": tokens * mask, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}


def scored(batch):
    return int((batch["labels"][:, 1:] != -100).sum())


def with_oracle(model, *args, **options):
    """A pipeline, and an unsplit model with the same weights."""
    return Pipeline(copy.deepcopy(model), *args, **options), model


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_close(actual, expected, bound=1e-5, name="the loss"):
    error, largest = float((whole(actual) - expected).abs().max()), float(expected.abs().max())
    assert error <= bound * largest + 1e-9, f"{name} differs by {error:.1e} of {largest:.1e}"


def assert_same_gradients(pipe, model, bound=1e-5):
    expected = dict(model.named_parameters(remove_duplicate=False))
    for name, parameter in pipe.named_parameters():
        assert (parameter.grad is None) == (expected[name].grad is None), name
        if parameter.grad is not None:
            assert_close(parameter.grad, expected[name].grad, bound, name)


def assert_same_step(pipe, model, batch, loss=None, **keywords):
    output = model(**batch, **keywords)
    expected = output.loss if loss is None else loss(output, batch)
    expected.backward()
    assert_close(pipe.forward_backward(**batch), expected.detach())
    assert_same_gradients(pipe, model)
