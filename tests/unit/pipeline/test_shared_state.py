"""State that layers share beside the hidden state crosses a boundary with it."""

from collections import UserDict

import pytest
import torch
from torch import nn

from stagewise import LayoutError, plan_stages
from tests.unit.pipeline.models import HALVES, WIDTH, Block, Plain, all_parts, assert_stages_match, tokens
from tests.unit.pipeline.test_running import RoutedBlock


class Sharing(Block):
    def forward(self, x, state, extra=None):
        if self.layer_idx in self.writers:
            state["keys"] = self.norm(x), x.argmax(-1)
        keys, chosen = state["keys"]
        return super().forward(x + keys, chosen) + (0 if extra is None else extra)


class SharingWithExperts(Sharing):
    def __init__(self):
        super().__init__()
        self.mlp = RoutedBlock()


class SharesKeys(Plain):
    def __init__(self, make=dict, writers=(0,), block=Sharing):
        super().__init__(layers=6, block=block)
        self.make = make
        for index, layer in enumerate(self.blocks):
            layer.layer_idx, layer.writers = index, writers

    def forward(self, tokens):
        x, state = self.embed(tokens), self.make()
        for block in self.blocks:
            x = block(x, state)
        return self.head(self.norm(x))


class PerLayerInputs(SharesKeys):
    def __init__(self):
        super().__init__(UserDict, writers=(0, 3))
        self.per_layer = nn.Linear(WIDTH, 6 * WIDTH)

    def forward(self, tokens):
        x, state = self.embed(tokens), self.make()
        extras = self.per_layer(x).unflatten(-1, (6, WIDTH))
        for index, block in enumerate(self.blocks):
            x = block(x, state, extras[:, :, index])
        return self.head(self.norm(x))


@pytest.mark.parametrize(
    "build",
    [SharesKeys, lambda: SharesKeys(UserDict, (0, 2, 5)), lambda: SharesKeys(block=SharingWithExperts), PerLayerInputs],
)
@pytest.mark.parametrize("stages", [2, 6])
def test_stages_that_share_state_compute_what_the_whole_model_computes(build, stages):
    model = build()
    layout = plan_stages(model, stages)
    parts = all_parts(model, layout)
    for batch, length in [(3, 7), (1, 4)]:
        assert_stages_match(model, layout, tokens(batch, length), parts=parts)
    with torch.inference_mode():
        sent = tokens()
        for part in parts:
            sent = part(sent)
        assert torch.equal(sent, model(tokens()))


@pytest.mark.parametrize(
    "leave",
    [
        lambda state, x: state.update(count=state.get("count", 0) + 1),
        lambda state, x: x.is_meta or state.update(only_with_data=x),
        lambda state, x: state.pop("given", None),
    ],
)
def test_a_change_to_the_dict_that_cannot_be_sent_is_refused(leave):
    class Layer(Block):
        def forward(self, x, state):
            leave(state, x)
            return super().forward(x)

    class Model(Plain):
        def forward(self, tokens):
            x, state = self.embed(tokens), UserDict(given=1)
            for block in self.blocks:
                x = block(x, state)
            return self.head(self.norm(x)) * len(state)

    model = Model(block=Layer)
    first, _ = all_parts(model, plan_stages(model, 2, modules=HALVES))
    with pytest.raises(LayoutError, match=r"'blocks\.0' leaves a result in one of its arguments"):
        first(tokens())
