"""A part from split_model is never taken for the whole model, and never runs on less than the stage before it had."""

import pytest
import torch

from stagewise import LayoutError, plan_stages
from tests.unit.pipeline import test_refusals as forwards
from tests.unit.pipeline.models import all_parts, assert_stages_match, from_transformers, tokens
from tests.unit.pipeline.test_peft import with_adapter
from tests.unit.training.test_replay import RunningSum


@pytest.mark.parametrize("build", [lambda: from_transformers("llama"), lambda: with_adapter(task_type="CAUSAL_LM")])
@pytest.mark.parametrize("forward", [None, "own"])
def test_the_methods_that_a_part_inherits_refuse_and_name_the_call_to_use(tmp_path, build, forward):
    model = build()
    for part in all_parts(model, plan_stages(model, 2), forward=forward):
        for module in (part, part.base_model, part.model):
            with pytest.raises(LayoutError, match=r"stagewise\.save_pretrained\(folder, model=parts\)"):
                module.save_pretrained(tmp_path)
        with pytest.raises(LayoutError, match="upload that folder"):
            part.push_to_hub("name")
        with pytest.raises(LayoutError, match=r"stagewise\.Pipeline"):
            part.generate(tokens())
        with pytest.raises(LayoutError, match="vocab_size"):
            part.resize_token_embeddings(66)
    assert not list(tmp_path.iterdir())
    model.save_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("keyword", "message"),
    [("attention_mask", "'attention_mask'"), ("position_ids", "'position_ids'"), ("is_causal", "a keyword")],
)
def test_a_stage_that_lacks_a_keyword_of_an_earlier_one_refuses(keyword, message):
    model, keywords = from_transformers("llama"), {keyword: torch.ones(3, 7, dtype=torch.long)}
    keywords = {"is_causal": False} if keyword == "is_causal" else keywords
    first, middle, last = all_parts(model, plan_stages(model, 3))
    with pytest.raises(LayoutError, match=f"was given {message}, and this one was not"):
        middle(*first(tokens(), **keywords))
    with pytest.raises(LayoutError, match=f"was given {message}, and this one was not"):
        last(*middle(*first(tokens(), **keywords), **keywords))


def test_a_running_sum_crosses_and_leaves_the_stages_even():
    model = RunningSum()
    layout = plan_stages(model, 2)
    assert [sum("blocks" in name for name in stage.modules) for stage in layout.stages] == [4, 4]
    assert_stages_match(model, layout, tokens())
    assert_stages_match(model, plan_stages(model, 4), tokens())


def test_a_layout_that_the_forward_makes_lopsided_is_pointed_out(caplog):
    def forward(self, tokens):
        x = kept = self.blocks[0](self.embed(tokens))
        for block in self.blocks[1:]:
            x = block(x)
        return self.head(self.norm(x + kept))

    plan_stages(forwards.with_forward(forward), 2)
    assert "times as large as it need be" in caplog.text
