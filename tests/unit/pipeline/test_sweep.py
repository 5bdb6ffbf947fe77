"""The nightly sweep of models: that it notices a fault, and a few of the bare parts that it tries."""

import pytest

from scripts.nightly.model_sweep import bare_parts
from scripts.nightly.model_sweep.__main__ import equal_classes, faults
from scripts.nightly.model_sweep.comparison import Result, check
from scripts.nightly.model_sweep.tasks import BARE_PARTS
from stagewise.training.counting import Weights


@pytest.mark.parametrize("model_type", ["gemma4_text", "glm_moe_dsa"])
def test_a_model_whose_layers_share_state_equals_the_unsplit_model(model_type):
    result = check(BARE_PARTS, model_type)
    assert (result.outcome, result.cause) == ("equal", "")


def test_a_recurrent_model_is_refused_with_its_cause():
    result = check(BARE_PARTS, "hrm_text")
    assert result.outcome == "refused" and "of stage 0 after" in result.cause


def test_the_sweep_notices_a_buffer_that_is_slightly_off(monkeypatch):
    def materialize_wrongly(parts, device, materialize=bare_parts.materialize):
        materialize(parts, device)
        parts[1].model.rotary_emb.inv_freq = parts[1].model.rotary_emb.inv_freq * 1.01

    monkeypatch.setattr(bare_parts, "materialize", materialize_wrongly)
    assert check(BARE_PARTS, "llama").outcome == "wrong"


def test_the_sweep_notices_microbatches_that_all_weigh_the_same(monkeypatch):
    monkeypatch.setattr(Weights, "_weight", lambda *_: 1 / 3)
    assert check("causal-lm", "llama").outcome == "wrong"


def test_a_class_is_listed_only_while_it_is_equal_in_each_of_its_tasks():
    with_text = Result("causal-lm", "gemma3", "equal", model_class="Gemma3")
    with_images = Result("image-text-to-text", "gemma3", "unbuilt", model_class="Gemma3")
    assert equal_classes([with_text]) == {"Gemma3"}
    assert equal_classes([with_text, with_images]) == set()
    assert faults([with_text, with_images], listed={"Gemma3": frozenset()}) == [with_images]
    assert [each.outcome for each in faults([with_text], listed={"Gemma3": frozenset(["left"])})] == ["wrong"]
    assert faults([with_text, with_images], listed={}) == []
