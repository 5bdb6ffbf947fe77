"""What a layer leaves behind, beside its output, either stays on its stage or is refused."""

from types import SimpleNamespace

import pytest
import torch

from stagewise import LayoutError, plan_stages, split_model
from tests.unit.pipeline.models import HALVES, Block, Plain, all_parts, assert_stages_match, run_in_turn, tokens

COLLECTED = []
WAY_OUT = r"(?s:.*)forward=callable\(part, stage, \*inputs\)"


class Routed(Block):
    """The shape of ``x[chosen]`` depends on the data, so this cannot run on the meta device."""

    def forward(self, x, *extra):
        chosen = x[..., 0] > 0
        x = x.index_put((chosen,), self.mlp(self.norm(x[chosen])))
        self.leave(x.square().mean(), *extra)
        return x


class Dense(Block):
    def forward(self, x, *extra):
        x = super().forward(x)
        self.leave(x.square().mean(), *extra)
        return x


def build(forward, leave, base=Routed, **attributes):
    """Each of ``attributes`` makes the first value of a layer's attribute."""
    block = type("Layer", (base,), {"leave": leave, "loss": property(lambda self: self.aux)})
    model = type("Model", (Plain,), {"forward": forward})(block=block)
    for layer in model.blocks:
        vars(layer).update({name: make() for name, make in attributes.items()})
    return model


def parts_of(model):
    return all_parts(model, plan_stages(model, 2, modules=HALVES))


def logits(self, tokens, *extra):
    x = self.embed(tokens)
    for block in self.blocks:
        x = block(x, *extra)
    return self.head(self.norm(x))


def adding(read):
    return lambda self, tokens: logits(self, tokens) + sum(read(block) for block in self.blocks)


def assign(self, aux):
    self.aux = aux


def assign_in_training(self, aux):
    self.aux = aux if self.training else 0


def assign_number(self, aux):
    self.aux = aux.item()


def append(self, aux):
    self.notes.append(aux)


@pytest.mark.parametrize(
    ("base", "leave", "first", "read"),
    [
        (Routed, assign, {"aux": float}, lambda block: block.aux),
        (Routed, assign, {"aux": int}, lambda block: block.aux),
        (Routed, assign, {"aux": float}, lambda block: block.loss),
        (Routed, assign, {"aux": lambda: None}, lambda block: 0 if block.aux is None else block.aux),
        (Routed, assign, {}, lambda block: getattr(block, "aux", 0)),
        (Dense, assign, {"aux": int}, lambda block: block.aux),
        (Dense, assign_number, {"aux": float}, lambda block: block.aux),
        (Dense, assign_in_training, {"aux": int}, lambda block: block.aux),
    ],
)
def test_an_attribute_that_a_layer_assigns_and_a_later_stage_uses_is_refused_at_the_split(base, leave, first, read):
    model = build(adding(read), leave, base, **first).eval()
    layout = plan_stages(model, 2, modules=HALVES)
    for rank in range(2):
        with pytest.raises(LayoutError, match="uses 'blocks.0.aux' of stage 0" + WAY_OUT):
            split_model(model, layout, rank)


def test_a_running_sum_of_the_layers_attributes_crosses():
    def forward(self, tokens):
        x, total = self.embed(tokens), 0
        for block in self.blocks:
            x = block(x)
            total = total + block.aux
        return self.head(self.norm(x)) + total

    model = build(forward, assign, aux=float)
    assert_stages_match(model, plan_stages(model, 2, modules=HALVES), tokens())


@pytest.mark.parametrize(("leave", "read"), [(assign, lambda block: block.aux), (append, lambda b: sum(b.notes))])
def test_an_attribute_that_is_used_only_with_a_keyword_is_refused_at_that_call(leave, read):
    def forward(self, tokens, balance=False):
        return logits(self, tokens) + (sum(read(block) for block in self.blocks) if balance else 0)

    model = build(forward, leave, aux=float, notes=list)
    parts = parts_of(model)
    assert torch.equal(run_in_turn(parts, tokens()), model(tokens()))
    with pytest.raises(LayoutError, match=r"'blocks\.0\.(aux|notes)'" + WAY_OUT):
        run_in_turn(parts, tokens(), balance=True)


@pytest.mark.parametrize(
    ("leave", "read"),
    [(append, lambda block: sum(block.notes)), (lambda self, aux: vars(self).update(aux=aux), lambda b: b.aux)],
)
def test_an_attribute_that_is_changed_in_another_way_is_refused_at_the_first_forward(leave, read):
    first, _ = parts_of(build(adding(read), leave, aux=float, notes=list))
    with pytest.raises(LayoutError, match=r"'blocks.0' changes 'blocks\.0\.(aux|notes)'" + WAY_OUT):
        first(tokens())


@pytest.mark.parametrize(
    ("make", "leave", "read"),
    [
        (list, lambda self, aux, sink: sink.append(aux), sum),
        (list, lambda self, aux, sink: sink.append(aux.item()), sum),
        (lambda: {"aux": 0}, lambda self, aux, sink: sink.update(aux=sink["aux"] + aux), lambda sink: sink["aux"]),
        (lambda: SimpleNamespace(all=[]), lambda self, aux, sink: sink.all.append(aux), lambda sink: sum(sink.all)),
        (lambda: torch.zeros(()), lambda self, aux, sink: sink.add_(aux), lambda sink: sink),
    ],
)
def test_a_result_left_in_an_argument_is_refused_at_the_first_forward(make, leave, read):
    first, _ = parts_of(build(lambda self, tokens: logits(self, tokens, sink := make()) + read(sink), leave))
    with pytest.raises(LayoutError, match="'blocks.0' leaves a result in one of its arguments" + WAY_OUT):
        first(tokens())


@pytest.mark.parametrize("base", [Routed, Dense])
def test_a_list_that_the_layers_share_with_their_parent_is_refused(base):
    def forward(self, tokens):
        self.notes.clear()
        return logits(self, tokens) + sum(self.notes)

    notes = []
    model = build(forward, append, base, notes=lambda: notes)
    model.notes = notes
    with pytest.raises(LayoutError, match="(changes 'blocks.0.notes'|through a plain list)" + WAY_OUT):
        run_in_turn(parts_of(model), tokens())


def test_a_global_that_the_layers_share_with_their_parent_is_refused():
    def forward(self, tokens):
        COLLECTED.clear()
        return logits(self, tokens) + sum(COLLECTED)

    first, _ = parts_of(build(forward, lambda self, aux: COLLECTED.append(aux)))
    with pytest.raises(LayoutError, match="'blocks.0' leaves a tensor in the global 'COLLECTED'" + WAY_OUT):
        first(tokens())


def test_statistics_that_the_forward_never_reads_are_kept_by_the_stage():
    def count(self, aux):
        self.calls += 1
        self.aux = aux.detach()
        self.notes.append(aux.item())

    model = build(adding(lambda block: block.scale), count, calls=int, notes=list, scale=lambda: 0.5)
    layout = plan_stages(model, 2)
    parts = all_parts(model, layout)
    for _ in range(2):
        assert_stages_match(model, layout, tokens(), parts=parts)
    assert (parts[0].blocks[0].calls, len(parts[1].blocks[3].notes)) == (2, 2)


def test_an_attribute_may_be_used_on_the_stage_that_assigns_it():
    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x) + block.aux
        return self.head(self.norm(x))

    model = build(forward, assign, aux=float)
    assert_stages_match(model, plan_stages(model, 2, modules=HALVES), tokens())


def test_the_last_stage_may_leave_its_results_anywhere():
    def leave(self, aux, sink):
        if sink is not None:
            sink.append(aux)
            self.notes.append(aux)

    def forward(self, tokens):
        x, sink = self.embed(tokens), []
        for depth, block in enumerate(self.blocks):
            x = block(x, sink if depth > 1 else None)
        return self.head(self.norm(x)) + sum(sink) + sum(self.blocks[3].notes)

    model = build(forward, leave, notes=list)
    assert_stages_match(model, plan_stages(model, 2, modules=HALVES), tokens())


def test_a_list_that_the_parent_hands_to_its_layers_as_an_attribute_is_refused():
    def forward(self, tokens):
        notes = []
        for block in self.blocks:
            block.notes = notes
        return logits(self, tokens) + sum(notes)

    first, _ = parts_of(build(forward, append))
    with pytest.raises(LayoutError, match=r"changes 'blocks\.0\.notes'" + WAY_OUT):
        first(tokens())
