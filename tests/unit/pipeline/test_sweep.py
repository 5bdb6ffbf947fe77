"""A few of the models that scripts/sweep_transformers.py tries each night."""

import pytest

from scripts import sweep_transformers


@pytest.mark.parametrize("model_type", ["gemma4_text", "glm_moe_dsa"])
def test_a_model_whose_layers_share_state_equals_the_unsplit_model(model_type):
    assert sweep_transformers.check(model_type) == (model_type, "equal", "")


def test_a_recurrent_model_is_refused_with_its_cause():
    _, outcome, cause = sweep_transformers.check("hrm_text")
    assert outcome == "refused" and "of stage 0 after" in cause


def test_the_sweep_notices_a_buffer_that_is_slightly_off(monkeypatch):
    def materialize_wrongly(parts, device, materialize=sweep_transformers.materialize):
        materialize(parts, device)
        parts[1].model.rotary_emb.inv_freq = parts[1].model.rotary_emb.inv_freq * 1.01

    monkeypatch.setattr(sweep_transformers, "materialize", materialize_wrongly)
    assert sweep_transformers.check("llama").outcome == "wrong"
