"""Microbatches weigh as their share of what the loss averages over, whatever that is. One process."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from stagewise import ConfigError, Pipeline
from stagewise.training.microbatches import cut
from tests.integration.stepping.oracle import assert_close, assert_same_gradients, assert_same_step, padded, tiny
from tests.unit.pipeline.models import VOCAB, Plain, tokens


def targets(ignored=-100):
    return (tokens(4, 7, seed=1) % (VOCAB - 1) + 1).masked_fill(
        torch.arange(7) >= torch.tensor([[7], [6], [1], [3]]), ignored
    )


def next_token(output, batch, **options):
    return cross_entropy(output[:, :-1].flatten(0, 1), batch["targets"][:, 1:].flatten(), **options)


def same_token(output, batch, **options):
    return cross_entropy(output.transpose(1, 2), batch["targets"], **options)


def assert_alike(loss, batch, **options):
    model = Plain()
    pipe = Pipeline(copy.deepcopy(model), microbatches=3, loss=loss, **options)
    expected = loss(model(batch["tokens"]), batch)
    expected.backward()
    assert_close(pipe.forward_backward(**batch), expected.detach())
    assert_same_gradients(pipe, model)


@pytest.mark.parametrize("loss", [next_token, same_token])
@pytest.mark.parametrize("ignored", [-100, 0])
def test_a_loss_of_ones_own_is_weighed_by_what_it_scores(loss, ignored):
    batch = {"tokens": tokens(4, 7), "targets": targets(ignored)}
    assert_alike(lambda output, batch: loss(output, batch, ignore_index=ignored), batch)


def masked_by_hand(output, batch):
    mask = batch["attention_mask"][:, 1:]
    each = cross_entropy(output[:, :-1].transpose(1, 2), batch["tokens"][:, 1:], reduction="none")
    return (each * mask).sum() / mask.sum()


def a_mean_of_each_rows_mean(output, batch):
    each = cross_entropy(output.transpose(1, 2), batch["tokens"], reduction="none") * batch["attention_mask"]
    return (each.sum(1) / batch["attention_mask"].sum(1)).mean()


def summed_and_divided(output, batch):
    targets = batch["tokens"].masked_fill(batch["attention_mask"] == 0, VOCAB + 7)
    total = cross_entropy(output.transpose(1, 2), targets, ignore_index=VOCAB + 7, reduction="sum")
    return total / (targets != VOCAB + 7).sum()


def targets_made_from_the_mask(output, batch):
    return cross_entropy(output.transpose(1, 2), batch["tokens"].masked_fill(batch["attention_mask"] == 0, -100))


def a_masked_regression(output, batch):
    return (output[..., 0].square() * batch["attention_mask"]).sum() / batch["attention_mask"].sum()


@pytest.mark.parametrize(
    "loss",
    [masked_by_hand, a_mean_of_each_rows_mean, summed_and_divided, targets_made_from_the_mask, a_masked_regression],
)
def test_a_loss_that_masks_by_hand_is_weighed_by_what_it_divides_by(loss):
    mask = (torch.arange(7) < torch.tensor([[7], [7], [2], [4]])).long()
    assert_alike(loss, {"tokens": tokens(4, 7), "attention_mask": mask})


def test_a_sum_of_two_means_over_different_items_is_refused():
    def loss(output, batch):
        return same_token(output, batch) + cross_entropy(output[:, 0], batch["classes"])

    with pytest.raises(ConfigError, match="microbatches=1"):
        assert_alike(loss, {"tokens": tokens(4, 7), "targets": targets(), "classes": torch.tensor([1, 5, 2, 7])})


def test_a_weight_for_each_class_is_not_cut_though_there_are_as_many_rows():
    def loss(output, batch):
        return binary_cross_entropy_with_logits(output[:, 0, :3], batch["labels"], pos_weight=batch["pos_weight"])

    assert_alike(
        loss, {"tokens": tokens(3, 7), "labels": 1 - torch.eye(3), "pos_weight": torch.tensor([1.0, 4.0, 9.0])}
    )


def test_a_model_that_has_time_first_is_not_cut_along_it():
    model, batch = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0), {"src": torch.randn(12, 4, 8)}
    pipe = Pipeline(copy.deepcopy(model), microbatches=3, loss=lambda output, batch: output[..., 0].square().mean())
    pipe.forward_backward(**batch)
    model(**batch)[..., 0].square().mean().backward()
    assert_same_gradients(pipe, model)


def test_a_microbatch_that_reaches_no_trained_weight_still_counts():
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x) if x.any() else x + 1

    model, rows = Model(2, 2), torch.tensor([[1.0, 2.0], [0.0, 0.0]])
    pipe = Pipeline(copy.deepcopy(model), microbatches=2, loss=lambda output, batch: output.square().mean())
    expected = sum(model(row).square().mean() for row in rows) / 2
    expected.backward()
    assert_close(pipe.forward_backward(x=rows), expected.detach())
    assert_same_gradients(pipe, model)
    with pytest.raises(ConfigError, match="no weight that trains"):
        pipe.forward_backward(x=rows[1:])


def test_class_weights_are_refused_until_the_count_is_given():
    weights, batch = torch.rand(VOCAB) + 0.1, {"tokens": tokens(4, 7), "targets": targets()}

    def loss(output, batch):
        return same_token(output, batch, weight=weights)

    with pytest.raises(ConfigError, match="Pass count="):
        assert_alike(loss, batch)
    assert_alike(loss, batch, count=lambda batch: weights[batch["targets"][batch["targets"] >= 0]].sum())


def test_a_loss_with_no_labels_is_a_mean_over_rows():
    batch = {"tokens": tokens(5, 7), "scores": torch.randn(5)}
    assert_alike(lambda output, batch: (output.mean((1, 2)) - batch["scores"]).square().mean(), batch)


def test_a_batch_with_no_label_at_all_has_the_unsplit_models_nan_and_harms_no_gradient():
    pipe, batch = Pipeline(tiny(), microbatches=2), padded([4, 4])
    assert pipe.forward_backward(**batch | {"labels": torch.full((2, 4), -100)}).isnan()
    assert all(parameter.grad is None for parameter in pipe.parameters())


def test_microbatches_that_are_cut_already_keep_their_own_shapes():
    model = tiny()
    pipe, rows = Pipeline(copy.deepcopy(model)), padded([9, 4, 6])
    expected = model(**rows).loss
    expected.backward()
    own = [{key: value[row : row + 1, :length] for key, value in rows.items()} for row, length in enumerate([9, 4, 6])]
    assert_close(pipe.forward_backward(*own), expected.detach())
    assert_same_gradients(pipe, model)


def test_an_input_that_autograd_tracks_gets_its_gradient():
    model, labels = tiny(), padded([5, 5, 2])["labels"]
    prompts = [torch.randn(5, 16, generator=torch.Generator().manual_seed(0)).requires_grad_() for _ in range(2)]
    model(inputs_embeds=prompts[0].tanh().expand(3, -1, -1), labels=labels).loss.backward()
    pipe = Pipeline(model, schedule="Interleaved1F1B", microbatches=3)
    pipe.forward_backward(inputs_embeds=prompts[1].tanh().expand(3, -1, -1), labels=labels)
    assert_close(prompts[1].grad, prompts[0].grad)


def test_one_process_needs_no_torchrun():
    model = tiny(tie_word_embeddings=True)
    assert_same_step(Pipeline(copy.deepcopy(model)), model, padded([6, 2, 4]))


@pytest.mark.parametrize(
    ("extra", "count"),
    [
        ({"position_ids": torch.arange(4)[None], "scale": torch.tensor(2.0), "note": "text"}, 2),
        ({"cache_position": torch.arange(4)}, 2),
        ({"per_position": torch.arange(4)}, 1),
        ({"edges": torch.zeros(9, 2)}, 1),
    ],
)
def test_an_entry_that_does_not_follow_the_rows_is_never_cut(extra, count):
    microbatches = cut({"input_ids": tokens(4, 4), **extra}, 2, "input_ids", None)
    assert len(microbatches) == count
    assert all(microbatch[key] is extra[key] for microbatch in microbatches for key in extra)


@pytest.mark.parametrize(
    ("options", "batch", "message"),
    [
        ({"pp_degree": 2}, {}, "torchrun --nproc-per-node 2"),
        ({"schedule": "1f2b"}, {}, "Choose from 1F1B"),
        ({"microbatches": 0}, {}, "1 or more"),
        ({}, {"token": tokens()}, "takes tokens, and the batch has 'token'"),
        ({}, {"tokens": [[1, 2]]}, "return_tensors='pt'"),
        ({}, {"tokens": tokens()[:0]}, "needs a row"),
        ({}, {"tokens": tokens()}, "has no loss"),
        ({"loss": lambda output, batch: output}, {"tokens": tokens()}, "one number"),
        ({}, {"tokens": tokens(), "num_items_in_batch": 0}, "above 0"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(options, batch, message):
    with pytest.raises(ConfigError, match=message):
        Pipeline(Plain(), **options).forward_backward(**batch)


def test_a_model_from_the_meta_device_does_not_train_before_it_is_loaded():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    with pytest.raises(ConfigError, match="Call load_pretrained"):
        Pipeline(model, loss=lambda output, batch: output.sum()).forward_backward(input=torch.ones(1, 2))


def test_a_schedule_file_is_followed_or_refused(tmp_path):
    model, file = tiny(), tmp_path / "schedule.csv"
    file.write_text("0F0,1F0,0F1,1I0,1F1,0B0,1B1,1W0,0B1\n")
    assert_same_step(Pipeline(copy.deepcopy(model), schedule=file, microbatches=2), model, padded([6, 2, 4]))
    file.write_text("0F0,0B0,1F0,1B0\n")
    with pytest.raises(ConfigError, match="in an order that can be followed"):
        Pipeline(model, schedule=file)
