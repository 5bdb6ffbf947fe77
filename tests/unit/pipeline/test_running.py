"""Stages of models that were written with no thought of a pipeline compute what the whole model computes."""

import copy
import pickle
from itertools import combinations, pairwise

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from stagewise import plan_stages
from stagewise.pipeline.planning import stage_units
from tests.unit.pipeline.models import VOCAB, WIDTH, Block, Plain, all_parts, assert_stages_match, tokens


class Glued(Plain):
    def __init__(self):
        super().__init__()
        self.act = nn.Tanh()
        self.register_buffer("shift", torch.randn(WIDTH))

    def forward(self, tokens):
        x = self.embed(tokens) * WIDTH**0.5
        for depth, block in enumerate(self.blocks, 1):
            x = self.act(block(x)) / depth + self.shift
        return self.head(self.norm(x).relu()).log_softmax(-1)


class ResidualInParent(Plain):
    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = x + 0.5 * block(x)
        return self.head(self.norm(x))


class InPlace(Plain):
    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
            x *= 2
            x[:, 0] = 0
        return self.head(self.norm(x))


class WithPositions(Plain):
    def __init__(self):
        super().__init__()
        self.positions = nn.Parameter(torch.randn(1, 16, WIDTH))
        self.temperature = nn.Parameter(torch.tensor(0.7))

    def forward(self, tokens, targets=None):
        batch, length = tokens.size()
        assert length <= 16
        x = self.embed(tokens) + self.positions[:, :length]
        mask = torch.arange(length, device=next(self.parameters()).device).expand(batch, -1) % 2
        for block in self.blocks:
            x = block(x, mask=mask.type_as(x))
        return self.head(self.norm(x)).view(batch * length, -1) / self.temperature, None


class PaddingFromTokens(Plain):
    def forward(self, tokens):
        mask = tokens != 3
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, mask)
        return self.head(self.norm(x))


class PairBlock(Block):
    def forward(self, pair):
        x, residual = pair
        return super().forward(x + residual), x


class PassesPairs(Plain):
    def __init__(self):
        super().__init__(block=PairBlock)

    def forward(self, tokens):
        x = self.embed(tokens)
        pair = x, x.sin()
        for block in self.blocks:
            pair = block(pair)
        return self.head(self.norm(pair[0] + pair[1]))


class Pooled(Plain):
    def forward(self, tokens):
        x = self.embed(tokens).sum(1)
        for block in self.blocks:
            x = block(x) / tokens.shape[1]
        return self.head(self.norm(x))


class ReachesIntoBlocks(Plain):
    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks[:]:
            if isinstance(block, Block):
                x = x + block.mlp(block.norm(x))
        return self.head.forward(self.norm(x))


class Checkpointed(Plain):
    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return self.head(self.norm(x))


class SkipsNone(Plain):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleDict({str(number): Block() for number in range(4)})

    def forward(self, tokens):
        x = self.embed(tokens) if self.embed is not None else tokens
        for block in self.blocks.values():
            x = block(x)
        x = self.norm(x) if self.norm is not None else x
        return self.head(x) if self.head is not None else x


class RoutedBlock(Block):
    def forward(self, x):
        chosen = x[..., 0] > 0
        return x.index_put((chosen,), self.mlp(self.norm(x[chosen])))


class Routed(Plain):
    def __init__(self):
        super().__init__(block=RoutedBlock)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x).view(*tokens.shape, -1)
        return self.head(self.norm(x))


class TwoStacks(nn.Module):
    """Registered in another order than they run, and with no place to cut between a gate and its block."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(WIDTH, VOCAB)
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.gates = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.embed = nn.Embedding(VOCAB, WIDTH)

    def forward(self, tokens):
        x = self.embed(tokens)
        for gate, block in zip(self.gates, self.blocks, strict=True):
            x = x + block(gate(x))
        return self.head(x)


def sequential():
    return nn.Sequential(
        nn.Embedding(VOCAB, WIDTH),
        nn.Sequential(*(Block() for _ in range(4))),
        nn.Tanh(),
        nn.LayerNorm(WIDTH),
        nn.Linear(WIDTH, VOCAB),
    )


MODELS = [Plain, Glued, ResidualInParent, InPlace, WithPositions, PaddingFromTokens, PassesPairs, Pooled]
MODELS += [ReachesIntoBlocks, Checkpointed, SkipsNone, Routed, TwoStacks, sequential]


@pytest.mark.parametrize("build", MODELS)
@pytest.mark.parametrize("stages", [1, 2, 4])
def test_stages_compute_what_the_whole_model_computes(build, stages):
    model = build()
    assert_stages_match(model, plan_stages(model, stages), tokens())


@pytest.mark.parametrize("build", [Glued, sequential])
def test_any_boundaries_will_do_even_around_a_lone_embedding_or_head(build):
    model = build()
    units = stage_units(model)
    for cuts in combinations(range(1, len(units)), 2):
        modules = [units[start:end] for start, end in pairwise([0, *cuts, len(units)])]
        assert_stages_match(model, plan_stages(model, 3, modules=modules), tokens())


@pytest.mark.parametrize("build", [WithPositions, Pooled])
def test_parts_serve_inputs_of_any_batch_and_length(build):
    model = build()
    layout = plan_stages(model, 3)
    parts = all_parts(model, layout)
    for batch, length in [(1, 1), (2, 5), (5, 2), (WIDTH, WIDTH)]:
        assert_stages_match(model, layout, tokens(batch, length), parts=parts)


def test_a_parents_parameter_takes_the_code_that_uses_it_to_its_stage():
    class Scaled(Plain):
        def forward(self, tokens):
            return self.head(self.norm(self.blocks[0](self.embed(tokens))) * self.scale)

    model = Scaled(layers=1)
    model.scale = nn.Parameter(torch.randn(WIDTH))
    for modules in ([["scale"], []], [[], ["scale"]]):
        layout = plan_stages(model, 2, modules=[["embed", "blocks", "norm", *modules[0]], ["head", *modules[1]]])
        assert_stages_match(model, layout, tokens())


@pytest.mark.parametrize("modules", [[["0"], ["2", "4"]], [["0"], ["1"], ["2", "3", "4"]]])
@pytest.mark.parametrize("forward", [None, "own"])
def test_each_activation_of_a_sequential_runs_once_named_or_not(modules, forward):
    act = nn.Softplus() if forward else nn.LeakyReLU(inplace=True)
    model = nn.Sequential(nn.Linear(3, 4), act, nn.Linear(4, 5), act, nn.Linear(5, 2))
    assert_stages_match(model, plan_stages(model, len(modules), modules=modules), torch.randn(6, 3), forward=forward)


def test_a_convolutional_network_runs_on_images_of_a_size_that_could_not_be_guessed():
    model = nn.Sequential(nn.Conv2d(3, 4, 3, stride=2), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.Flatten(), nn.Linear(36, 2))
    assert_stages_match(model, plan_stages(model, 3), torch.randn(2, 3, 11, 11))


def test_an_example_shows_the_split_how_to_call_the_forward():
    class NeedsMask(Plain):
        def forward(self, tokens, mask):
            x = self.embed(tokens)
            for block in self.blocks:
                x = block(x, mask.view(x.shape[:2]))
            return self.head(self.norm(x))

    model, example = NeedsMask(), {"tokens": tokens(2, 2), "mask": torch.ones(4)}
    assert_stages_match(model, plan_stages(model, 2), tokens(3, 7), {"mask": torch.rand(21)}, example=example)


def test_own_forward_is_kept_for_a_model_that_skips_absent_children():
    model = SkipsNone()
    layout = plan_stages(model, 2)
    first, second = all_parts(model, layout, forward="own")
    assert (type(second), second.embed, first.head, list(second.blocks)) == (SkipsNone, None, None, ["2", "3"])
    assert second.forward.__func__ is SkipsNone.forward
    assert_stages_match(model, layout, tokens(), forward="own")


def test_a_supplied_forward_is_given_the_part_and_its_stage():
    def forward(part, stage, x):
        for name in stage.modules:
            x = part.get_submodule(name)(x)
        return x

    model = Plain()
    assert_stages_match(model, plan_stages(model, 2), tokens(), forward=forward)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda part: pickle.loads(pickle.dumps(part))])
def test_a_copy_of_a_part_runs_on_its_own_weights(duplicate):
    model = WithPositions()
    layout = plan_stages(model, 2)
    reference, copies = copy.deepcopy(model), [duplicate(part) for part in all_parts(model, layout)]
    nn.init.zeros_(model.head.weight)
    assert_stages_match(reference, layout, tokens(), parts=copies)


def test_parts_of_a_meta_model_run_once_they_are_filled():
    model = WithPositions()
    with torch.device("meta"):
        empty = WithPositions()
        layout = plan_stages(empty, 2)
        parts = all_parts(empty, layout)
    for part in parts:
        part.to_empty(device="cpu").load_state_dict({key: model.state_dict()[key] for key in part.state_dict()})
    assert_stages_match(model, layout, tokens(), parts=parts)


def test_planning_and_splitting_leave_the_random_state_alone():
    class Noisy(Plain):
        def forward(self, tokens):
            return super().forward(tokens) + torch.randn(VOCAB)

    model = Noisy()
    before = torch.get_rng_state()
    all_parts(model, plan_stages(model, 2))
    assert torch.equal(torch.get_rng_state(), before)


def test_layers_that_the_forward_never_calls_are_no_stage_of_their_own():
    class WithTower(Plain):
        def __init__(self):
            super().__init__()
            tower = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))
            self.embed = nn.ModuleDict({"text": nn.Embedding(VOCAB, WIDTH), "tower": tower})

        def forward(self, tokens):
            x = self.embed["text"](tokens)
            for block in self.blocks:
                x = block(x)
            return self.head(self.norm(x))

    model = WithTower()
    assert_stages_match(model, plan_stages(model, 3), tokens())
