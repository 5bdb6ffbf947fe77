"""Models of every task, on three stages in one process. The nightly sweep does this for all that transformers has."""

import copy

import pytest
import torch
from torch import nn

from scripts.nightly.model_sweep.comparison import check
from scripts.nightly.model_sweep.tasks import TASKS
from stagewise import Pipeline
from stagewise.pipeline.costs import Workload
from stagewise.pipeline.planning import plan_by_time, stage_units
from stagewise.training.microbatches import cut
from stagewise.training.swept import is_swept
from tests.cases import case
from tests.integration.stepping.oracle import assert_close, assert_same_gradients, assert_same_step, padded, tiny


def on_three_stages(model, **options):
    model = copy.deepcopy(model)
    layout = plan_by_time(model, 1, [1] * 3, "loop", Workload())
    return Pipeline(model, layout=layout, schedule="Interleaved1F1B", **({"microbatches": 3, "prove": True} | options))


@pytest.mark.parametrize(
    ("task", "model_type", "microbatches"),
    [
        ("masked-lm", "bert", 3),
        ("seq2seq-lm", "t5", 3),
        ("sequence-classification", "llama", 3),
        ("regression", "distilbert", 3),
        ("token-classification", "deberta-v2", 3),
        ("question-answering", "bart", 3),
        ("image-classification", "dinov2", 3),
        ("image-classification", "resnet", 3),
        ("speech-seq2seq", "whisper", 3),
        ("image-text-to-text", "llava", 3),
        ("image-text-to-text", "gemma3", 3),
        ("image-text-to-text", "qwen2_vl", 3),
        pytest.param("image-text-to-text", "smolvlm", 2, id="a row whose images are all padding"),
        pytest.param("image-text-to-text", "llava_next", 3, id="images in tiles"),
        pytest.param("image-text-to-text", "janus", 3, id="layers in a tower with no telling name"),
        pytest.param("seq2seq-lm", "omniasr", 3, id="sounds with a padding_mask"),
        pytest.param("seq2seq-lm", "t5gemma", 3, id="a norm that is registered before the layers"),
        pytest.param("masked-lm", "xlm", 3, id="layers in lists side by side"),
        pytest.param("ctc", "wav2vec2", 3, id="requires_grad set on the input"),
        case("image-classification", "cvt", 3, in_ci=False, id="batch norm on one row, with a permuted gradient"),
        pytest.param("causal-lm", "prophetnet", 3, id="each target scored twice"),
    ],
)
def test_loss_and_gradients_are_the_unsplit_models(task, model_type, microbatches):
    result = check(task, model_type)
    assert (result.outcome, result.cause, result.microbatches) == ("equal", "", microbatches)


def test_embeddings_may_take_the_place_of_the_tokens():
    model, batch = tiny(), padded([9, 4, 7, 3])
    batch["inputs_embeds"] = torch.randn(*batch.pop("input_ids").shape, model.config.hidden_size)
    assert_same_step(on_three_stages(model), model, batch)


def test_a_forward_that_rebuilds_its_attention_leaves_stages_that_train_on():
    model = TASKS["masked-lm"].build("big_bird", "cpu")
    pipe = on_three_stages(model)
    for _ in range(2):
        assert_same_step(pipe, model, TASKS["masked-lm"].batch(model))
    assert all(issubclass(type(module), nn.Module) for part in pipe.parts for module in part.modules())


def test_masked_sound_and_dropped_layers_pass_the_proof_and_train_the_mask():
    settings = {"mask_time_prob": 0.5, "mask_time_length": 2, "layerdrop": 0.3, "hidden_dropout": 0.1}
    model = TASKS["ctc"].build("wav2vec2", "cpu", **settings)
    pipe = on_three_stages(model)
    assert pipe.forward_backward(**TASKS["ctc"].batch(model)).isfinite()
    assert dict(pipe.named_parameters())["wav2vec2.masked_spec_embed"].grad.any()


def test_batch_norm_sees_one_microbatch_at_a_time():
    model = TASKS["image-classification"].build("resnet", "cpu").double()
    pipe = on_three_stages(model, microbatches=2)
    images, labels = torch.randn(6, 3, 32, 32).double(), torch.arange(6) % 3
    expected = sum(model(images[rows], labels=labels[rows]).loss for rows in (slice(3), slice(3, 6))) / 2
    expected.backward()
    assert_close(pipe.forward_backward(pixel_values=images, labels=labels), expected.detach())
    assert_same_gradients(pipe, model)
    for part in pipe.parts:
        for name, statistic in part.named_buffers():
            assert_close(statistic, model.get_buffer(name), name=name)


def test_patches_and_their_grid_stay_with_their_rows():
    model = TASKS["image-text-to-text"].build("qwen2_vl", "cpu")
    batch = TASKS["image-text-to-text"].batch(model)
    first, second, third = cut(batch, 3, "input_ids", model.config)
    assert first["image_grid_thw"].tolist() == [[1, 4, 4], [1, 2, 4], [1, 4, 2]]
    assert torch.equal(first["pixel_values"], batch["pixel_values"][:32])
    assert second.keys() == batch.keys() - {"pixel_values", "image_grid_thw"}
    assert torch.equal(third["pixel_values"], batch["pixel_values"][32:])


def test_an_entry_that_may_follow_the_images_or_the_rows_is_not_cut():
    model = TASKS["image-text-to-text"].build("llava", "cpu")
    batch = TASKS["image-text-to-text"].batch(model)
    assert len(batch["pixel_values"]) == len(batch["input_ids"])
    assert len(cut(batch | {"scales": torch.rand(4)}, 3, "input_ids", model.config)) == 1


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.norm = nn.Linear(4, 1), nn.LayerNorm(4)
        self.mlps = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.mixers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.start = nn.Parameter(torch.zeros(4))

    def embed(self, left, right):
        return left.to(self.head.weight.dtype) + right + self.start

    def forward(self, left, right):
        hidden = self.embed(left, right)
        for number, mixer in enumerate(self.mixers):
            hidden = self.mlps[number](mixer(hidden))
        return self.head(self.norm(hidden))


def test_a_forward_that_cannot_be_traced_is_laid_out_in_the_order_of_its_source():
    assert stage_units(TwoInputs()) == ["start", "mixers.0", "mlps.0", "mixers.1", "mlps.1", "norm", "head"]


def test_only_a_swept_model_with_its_own_code_goes_without_the_proof():
    model = tiny()
    assert is_swept(model)
    model.model.norm.register_forward_hook(lambda *_: None)
    assert not is_swept(model)
    assert not is_swept(TASKS["causal-lm"].build("reformer", "meta"))
