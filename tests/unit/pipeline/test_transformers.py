import pytest
import torch

from stagewise import LayoutError, plan_stages, split_model
from stagewise.pipeline.planning import stage_units
from tests.unit.pipeline.models import all_parts, assert_stages_match, from_transformers, tokens

SLIDING = {
    "use_sliding_window": True,
    "sliding_window": 2,
    "layer_types": ["full_attention", "full_attention", "sliding_attention", "full_attention"],
}
FAMILIES = [("llama", {}), ("qwen3", {"tie_word_embeddings": True, **SLIDING}), ("gpt2", {"pad_token_id": 0})]


@pytest.mark.parametrize(("family", "settings"), FAMILIES)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_stages_match_the_whole_model_with_and_without_padding(family, settings, attention):
    model = from_transformers(family, attn_implementation=attention, **settings)
    layout = plan_stages(model, 2, placement="v")
    parts = all_parts(model, layout)
    padding = (torch.arange(7) >= torch.tensor([[0], [2], [3]])).long()
    assert_stages_match(model, layout, tokens(2, 9), parts=parts)
    assert_stages_match(model, layout, tokens(3, 7), {"attention_mask": padding}, parts=parts)


@pytest.mark.parametrize(("family", "settings"), FAMILIES)
def test_every_unit_can_be_a_stage_of_its_own(family, settings):
    model = from_transformers(family, **settings)
    units = stage_units(model)
    assert_stages_match(model, plan_stages(model, len(units), modules=[[unit] for unit in units]), tokens())


def test_one_hidden_state_is_all_that_crosses_a_boundary():
    model = from_transformers("llama")
    first, second = all_parts(model, plan_stages(model, 2))
    expected = model(tokens(), output_hidden_states=True)
    assert torch.equal(hidden := first(input_ids=tokens()), expected.hidden_states[2])
    assert torch.equal(second(hidden, input_ids=tokens()), expected.logits)
    assert torch.equal(second(hidden, labels=tokens()), model(tokens(), labels=tokens()).loss)


def test_dropout_is_applied_once_and_skipped_code_draws_no_random_numbers():
    model = from_transformers("gpt2", embd_pdrop=0.5, resid_pdrop=0.5).train()
    first, second = all_parts(model, plan_stages(model, 2))
    torch.manual_seed(0)
    expected = model(tokens()).logits
    torch.manual_seed(0)
    assert torch.equal(second(first(tokens())), expected)


def test_rotary_embedding_stays_on_every_stage_though_the_layout_names_it():
    model = from_transformers("llama")
    units = stage_units(model)
    assert_stages_match(model, plan_stages(model, 2, modules=[[*units[:2], "model.rotary_emb"], units[2:]]), tokens())


def test_parts_can_be_cast_after_the_split():
    model = from_transformers("llama", attn_implementation="eager")
    layout = plan_stages(model, 2)
    parts = [part.to(torch.bfloat16) for part in all_parts(model, layout)]
    assert_stages_match(model.to(torch.bfloat16), layout, tokens(), parts=parts)


def test_parts_run_under_autocast():
    model = from_transformers("llama")
    layout = plan_stages(model, 2)
    with torch.autocast("cpu", torch.bfloat16):
        assert_stages_match(model, layout, tokens())


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_of_transformers_keeps_the_gradients(reentrant):
    model = from_transformers("llama").train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_stages_match(model, plan_stages(model, 2), tokens())


def test_values_from_every_layer_are_refused_not_given_in_part():
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    model = from_transformers("qwen3_moe", **experts)
    layout = plan_stages(model, 2)
    assert_stages_match(model, layout, tokens())
    with pytest.raises(LayoutError, match="output_router_logits asks for a value from every layer"):
        split_model(model, layout, 0)[0](tokens(), output_router_logits=True)
    model.config.output_router_logits = True
    with pytest.raises(LayoutError, match="output_router_logits adds a loss"):
        split_model(model, layout, 0)


def test_the_cache_is_off_for_a_model_that_does_not_name_its_switch():
    model = from_transformers("granitemoe", num_local_experts=2, num_experts_per_tok=1)
    assert_stages_match(model, plan_stages(model, 2), tokens())
