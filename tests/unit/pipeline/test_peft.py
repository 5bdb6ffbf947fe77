import pytest
import torch

from stagewise import materialize, plan_stages
from tests.unit.pipeline.models import all_parts, assert_stages_match, from_transformers, tokens


def with_adapter(family="llama", **settings):
    import peft

    config = peft.LoraConfig(r=2, init_lora_weights=False, **{"target_modules": ["q_proj", "v_proj"], **settings})
    return peft.get_peft_model(from_transformers(family), config)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {"task_type": "CAUSAL_LM"},
        {},
        {"task_type": "CAUSAL_LM", "target_modules": ["embed_tokens", "up_proj"], "modules_to_save": ["lm_head"]},
        {"task_type": "CAUSAL_LM", "use_dora": True},
        {"task_type": "CAUSAL_LM", "family": "gpt2", "target_modules": ["c_attn"]},
    ],
)
def test_stages_of_a_peft_model_keep_its_names_and_compute_what_it_computes(settings):
    model = with_adapter(**settings)
    layout = plan_stages(model, 3)
    parts = all_parts(model, layout)
    assert sorted(key for part in parts for key in part.state_dict()) == sorted(model.state_dict())
    assert_stages_match(model, layout, tokens(), {"attention_mask": torch.ones(3, 7, dtype=torch.long)}, parts=parts)


def test_a_peft_model_leaves_the_meta_device():
    whole = with_adapter(task_type="CAUSAL_LM")
    with torch.device("meta"):
        model = with_adapter(task_type="CAUSAL_LM")
    layout = plan_stages(model, 2)
    materialize(parts := all_parts(model, layout), "cpu")
    for part in parts:
        part.load_state_dict(whole.state_dict(), strict=False)
    assert_stages_match(whole, layout, tokens(), parts=parts)
