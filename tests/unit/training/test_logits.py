"""The loss without whole logits, against the unsplit model with its own."""

import copy

import peft
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import prune
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from stagewise import ConfigError, Pipeline
from stagewise.training.logits import cross_entropy as chunking
from tests.integration.stepping.oracle import (
    VOCAB,
    assert_close,
    assert_same_gradients,
    assert_same_step,
    padded,
    scored,
    tiny,
    with_oracle,
)

CHUNK, WIDTH = 4, 16


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunking, "positions_in_a_chunk", lambda *_: CHUNK)


class LogitsMade(TorchDispatchMode):
    """The rows of each product with the head's weight, but for those inside torch's own chunked operator."""

    def __init__(self):
        super().__init__()
        self.rows, self.uses_torchs_operator = [], False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.uses_torchs_operator |= "linear_cross_entropy" in str(func)
        is_product = func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        if is_product and args[-1].shape == (WIDTH, VOCAB) and torch._C._current_graph_task_id() < 0:
            self.rows.append(len(result))
        return result


def batch():
    rows = padded([12, 7, 9])
    rows["labels"][0, :5] = -100
    return rows


def with_adapter(**settings):
    config = peft.LoraConfig(**({"target_modules": ["q_proj", "lm_head"], "init_lora_weights": False} | settings))
    return peft.get_peft_model(tiny(), config)


def with_bias():
    model = tiny("phi", head_dim=8)
    nn.init.normal_(model.lm_head.bias)
    return model


HEADS = {
    "plain": tiny,
    "tied": lambda: tiny(tie_word_embeddings=True),
    "capped": lambda: tiny("gemma2", final_logit_softcapping=2.0),
    "scaled": lambda: tiny("cohere", logit_scale=0.3),
    "bias": with_bias,
    "adapter": with_adapter,
    "DoRA": lambda: with_adapter(use_dora=True),
    "saved copy": lambda: with_adapter(target_modules=["q_proj"], modules_to_save=["lm_head"]),
    "trained tokens": lambda: with_adapter(target_modules=["q_proj"], trainable_token_indices={"lm_head": [3, 4]}),
    "frozen": lambda: with_adapter(target_modules=["q_proj"]),
}


@pytest.mark.parametrize("head", HEADS)
def test_a_head_gets_the_unsplit_gradients_from_a_few_labelled_positions_at_a_time(head):
    pipe, model = with_oracle(HEADS[head](), trim_padding=False)
    expected = model(**batch()).loss
    expected.backward()
    for call in (pipe.forward_backward, pipe.evaluate):
        with LogitsMade() as made:
            assert_close(call(**batch()), expected.detach())
        assert max(made.rows, default=0) <= CHUNK
        assert made.uses_torchs_operator or sum(made.rows) == scored(batch())
    assert_same_gradients(pipe, model)


@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyOptions"), reason="torch has no such operator")
def test_a_plain_head_uses_torchs_operator():
    with LogitsMade() as made:
        Pipeline(tiny()).forward_backward(**batch())
    assert made.uses_torchs_operator


def test_in_bfloat16_the_loss_keeps_the_precision_of_float32():
    pipe, model = with_oracle(tiny(), mixed_precision=torch.bfloat16, trim_padding=False)
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(**batch()).loss
    expected.backward()
    assert_close(pipe.forward_backward(**batch()), expected.detach())
    assert_same_gradients(pipe, model, bound=2e-2)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, logits):
        return 2 * logits

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


def shifted(logits, rows, **options):
    return cross_entropy(logits[:, :-1].reshape(-1, VOCAB), rows["labels"][:, 1:].flatten(), **options)


def after_writing_through_a_view(logits, rows):
    before, view = logits * 1, logits[:, :-1]
    logits[..., 5] = 0.0
    return shifted(before, rows) + cross_entropy(view.flatten(0, 1), rows["labels"][:, 1:].flatten())


def with_a_hook(logits, rows):
    logits.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return shifted(logits, rows)


def with_its_own_gradient(logits, rows):
    loss = shifted(logits * 2, rows)
    loss.backward(retain_graph=True)
    return loss


def by_mask(logits, rows):
    labels = rows["labels"][:, 1:]
    return nn.CrossEntropyLoss()(logits[:, :-1][labels != -100], labels[labels != -100])


def after_a_metric(logits, rows):
    torch.inference_mode()(torch.argmax)(logits, -1)
    return shifted(logits, rows)


def with_a_mask_cast_to_the_logits(logits, rows):
    return shifted(logits, rows, reduction="sum") / torch.ones(VOCAB).to(logits).numel()


def with_a_builtin_hook(logits, rows):
    logits.register_hook([].append)
    return shifted(logits, rows)


LOSSES = {
    "metric": after_a_metric,
    "cast to the logits": with_a_mask_cast_to_the_logits,
    "builtin hook": with_a_builtin_hook,
    "smoothing": lambda logits, rows: shifted(logits, rows, label_smoothing=0.1),
    "sum": lambda logits, rows: shifted(logits, rows, reduction="sum"),
    "each": lambda logits, rows: shifted(logits, rows, reduction="none").square().mean(),
    "class weights": lambda logits, rows: shifted(logits, rows, weight=torch.linspace(1, 2, VOCAB)),
    "constant bias": lambda logits, rows: shifted(torch.linspace(0, 3, VOCAB)[None] + logits.double(), rows).float(),
    "bias by position": lambda logits, rows: shifted(logits * torch.arange(12)[:, None], rows),
    "classes second": lambda logits, rows: cross_entropy(logits.transpose(1, 2), rows["labels"]),
    "z-loss": lambda logits, rows: shifted(logits, rows) + logits.logsumexp(-1).square().mean(),
    "Function": lambda logits, rows: shifted(Doubling.apply(logits / 3), rows) + logits.tanh().mean(),
    "checkpoint": lambda logits, rows: checkpoint(shifted, logits / 2, rows, use_reentrant=False),
    "reentrant checkpoint": lambda logits, rows: checkpoint(shifted, logits / 2, rows, use_reentrant=True),
    "in place": lambda logits, rows: shifted(logits.div_(2), rows),
    "write": after_writing_through_a_view,
    "hook": with_a_hook,
    "two backwards": with_its_own_gradient,
    "mask": by_mask,
    "compiled": lambda logits, rows: torch.compile(shifted, backend="aot_eager")(logits, rows),
}


@pytest.mark.parametrize("use", LOSSES)
def test_whatever_a_loss_does_with_the_logits_it_gets_the_unsplit_gradients(use):
    def loss(output, rows):
        return LOSSES[use](output.logits, rows)

    pipe, model = with_oracle(tiny(), loss=loss)
    assert_same_step(pipe, model, batch(), loss)


def test_logits_that_a_loss_keeps_are_those_from_before_the_weights_change():
    kept, model = [], tiny()
    pipe = Pipeline(copy.deepcopy(model), loss=lambda output, _: kept.append(output.logits) or output.loss)
    pipe.forward_backward(**batch())
    torch.optim.SGD(pipe.parameters(), lr=1.0).step()
    assert_close(kept[0].detach(), model(**batch()).logits.detach())


def test_a_change_in_place_that_a_function_would_miss_is_refused():
    def loss(output, rows):
        output.logits.mul_(2)
        return shifted(Doubling.apply(output.logits), rows)

    with pytest.raises(ConfigError, match="Change a copy"):
        Pipeline(tiny(), loss=loss).forward_backward(**batch())


@pytest.mark.parametrize("label", [-1, VOCAB])
def test_a_label_outside_the_vocabulary_is_an_error(label):
    rows = batch()
    rows["labels"][1, 3] = label
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        Pipeline(tiny()).forward_backward(**rows)


def test_a_hook_that_comes_after_the_cross_entropy_is_refused():
    def loss(output, rows):
        output.logits.register_hook(torch.zeros_like)
        return output.loss

    with pytest.raises(ConfigError, match="another key"):
        Pipeline(tiny(), loss=loss).forward_backward(**batch())


def test_in_float16_the_logits_are_whole_so_that_a_loss_scale_reaches_them():
    with torch.autocast("cpu", torch.float16), LogitsMade() as made:
        Pipeline(tiny(), loss=lambda output, _: output.loss * 1024).forward_backward(**batch())
    assert max(made.rows) == batch()["labels"].numel()


def test_a_pruned_head_is_evaluated():
    pipe, model = with_oracle(tiny())
    for each in (model, pipe.parts[0]):
        prune.l1_unstructured(each.lm_head, "weight", 0.3)
    assert_close(pipe.evaluate(**batch()), model(**batch()).loss.detach())
