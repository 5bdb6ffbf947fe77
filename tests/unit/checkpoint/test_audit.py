"""The audit's decisions, on plain data and with no process group."""

import copy
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from stagewise import IncompleteCheckpointError, KeyCollisionError, plan_stages, split_model
from stagewise.checkpoint.audit.auditor import audit_shards, take_fingerprints
from stagewise.checkpoint.state.items import Kind, collect
from stagewise.checkpoint.state.shards import ShardInfo, local_shards
from tests.unit.checkpoint.models import Net, trained


def held(model, optimizer=None, extra=None, per_rank=None, rank=0):
    return local_shards(collect(model, optimizer, extra, per_rank, rank))


def audit(*ranks, layout=None):
    """Run all three checks on each rank's shards, and return the names that each rank would write."""
    plan = audit_shards([[shard.info for shard in shards] for shards in ranks], layout)
    work = list(zip(ranks, plan.assignments, strict=True))
    if finding := plan.check_agreement([take_fingerprints(shards, assignment) for shards, assignment in work]):
        raise finding
    return [[shards[position].info.name for position in assignment.write] for shards, assignment in work]


def stages(model, count=2, **options):
    layout = plan_stages(model, count, **options)
    return layout, [split_model(copy.deepcopy(model), layout, rank, forward="own") for rank in range(count)]


def sliced(model, start, stop):
    part = nn.Module()
    part.layers = nn.ModuleList(list(model.layers)[start:stop])
    return part


def shard(offsets, sizes, shape=(4, 6)):
    return ShardInfo("w", Kind.PARAMETER, 0, torch.float32, shape, offsets, sizes)


def statistics(mean):
    module = nn.BatchNorm1d(2, affine=False)
    module.running_mean.fill_(mean)
    return module


class Counting(nn.Linear):
    def __init__(self, state):
        torch.manual_seed(0)
        super().__init__(2, 2)
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def test_a_sound_split_writes_each_name_once_and_takes_no_fingerprint():
    layout, parts = stages(Net())
    written = audit(*map(held, parts), layout=layout)
    assert sorted(written[0] + written[1]) == sorted(Net().state_dict())
    plan = audit_shards([[shard.info for shard in held(part)] for part in parts], layout)
    assert [assignment.fingerprint for assignment in plan.assignments] == [[], []]


def test_renumbered_layers_are_refused_in_a_summary():
    model = Net(layers=32, width=50, hidden=100)
    with pytest.raises(KeyCollisionError) as refusal:
        audit(held(sliced(model, 0, 16)), held(sliced(model, 16, 32)))
    assert str(refusal.value).splitlines()[:2] == [
        "ranks 0 and 1 hold different tensors under the same 32 names",
        "  layers.{0..15}.down.weight, layers.{0..15}.up.weight   (first: layers.0.down.weight)",
    ]
    assert "drop 640.0 kB" in str(refusal.value) and "split_model()" in str(refusal.value)


def test_a_layout_catches_renumbering_even_where_the_values_agree():
    model = nn.Module()
    model.layers = nn.ModuleList(nn.RMSNorm(3) for _ in range(4))
    ranks = held(sliced(model, 0, 2)), held(sliced(model, 2, 4))
    audit(*ranks)
    layout = plan_stages(model, 2, modules=[["layers.0", "layers.1"], ["layers.2", "layers.3"]])
    for replicas in (1, 2):
        with pytest.raises(KeyCollisionError, match=r"layers\.\{0\.\.1\}\.weight"):
            audit(*ranks * replicas, layout=layout)


@pytest.mark.parametrize("with_layout", [False, True])
def test_two_stages_of_one_rank_may_not_share_a_name(with_layout):
    model = Net()
    with pytest.raises(KeyCollisionError, match="two parts of rank 0"):
        audit(held([sliced(model, 0, 2), sliced(model, 2, 4)]), layout=plan_stages(model, 2) if with_layout else None)


def test_a_module_kept_on_two_stages_is_refused_with_a_layout():
    layout, parts = stages(Net())
    parts[1][0].embed = parts[0][0].embed
    with pytest.raises(KeyCollisionError, match=r"embed\.weight"):
        audit(*map(held, parts), layout=layout)


def test_a_layout_accepts_replicas_virtual_stages_and_the_unsplit_model():
    layout, parts = stages(Net(), num_stages=4)
    for ranks in ([*parts, *parts], [Net(), Net()], [parts[0] + parts[1]], [Net(), *parts]):
        written = audit(*map(held, ranks), layout=layout)
        assert sorted(name for names in written for name in names) == sorted(Net().state_dict())


def test_the_ranks_of_a_stage_may_each_hold_their_own_experts():
    model = Net()
    model.layers[0].experts = nn.ModuleDict({"0": nn.Linear(1, 1), "1": nn.Linear(1, 1)})
    layout, (first, last) = stages(model)
    ranks = [copy.deepcopy(first), first, last, last]
    for rank in range(2):
        del ranks[rank][0].layers[0].experts[str(rank)]
    written = audit(*map(held, ranks), layout=layout)
    assert sorted(name for names in written for name in names) == sorted(model.state_dict())


def test_a_renumbered_middle_stage_is_caught_though_it_looks_like_a_part_of_the_first():
    model = Net(layers=6)
    modules = [["embed", "layers.0", "layers.1"], ["layers.2", "layers.3"], ["layers.4", "layers.5", "head"]]
    layout, (first, _, last) = stages(model, 3, modules=modules)
    with pytest.raises(KeyCollisionError, match="ranks 0 and 1 hold tensors of different stages"):
        audit(held(first), held(sliced(model, 2, 4)), held(last), layout=layout)


@pytest.mark.parametrize("other", [nn.Linear(2, 3), nn.Linear(2, 2).double()], ids=["shape", "dtype"])
def test_one_name_has_one_shape_and_dtype(other):
    with pytest.raises(KeyCollisionError, match="different shape, dtype or role"):
        audit(held(nn.Linear(2, 2)), held(other))


def test_a_stage_that_takes_no_part_is_missed():
    layout, parts = stages(Net())
    with pytest.raises(IncompleteCheckpointError, match=r"no rank holds head\.weight, layers\.\{2\.\.3\}"):
        audit(held(parts[0]), layout=layout)


def test_a_model_that_changed_since_the_plan_is_refused():
    model = Net()
    layout = plan_stages(model, 2)
    model.head = nn.Linear(6, 3)
    with pytest.raises(IncompleteCheckpointError, match=r"(?s)does not know head\.bias.*\[3, 6\], and \[7, 6\]"):
        audit(held(model), layout=layout)


def test_module_state_may_change_its_shape_after_the_plan():
    model = nn.Sequential(Counting(torch.zeros(0)), nn.Linear(2, 2))
    layout = plan_stages(model, 2, modules=[["0"], ["1"]])
    model[0].state = torch.ones(3)
    assert "0._extra_state" in audit(held(model), layout=layout)[0]


def test_an_optimizer_of_other_parameters_is_named_as_the_cause():
    ranks = [held(Net(), trained(hidden=hidden)[1]) for hidden in (10, 11)]
    with pytest.raises(IncompleteCheckpointError, match="parameters that the model does not"):
        audit(*ranks)


boxes = st.tuples(st.integers(0, 2), st.integers(0, 1), st.integers(0, 3), st.integers(1, 2))


@given(st.sets(boxes, min_size=1, max_size=3) | st.sets(boxes.filter(lambda b: b[1::2] == (0, 2)), min_size=1))
def test_shards_are_accepted_exactly_when_they_cover_the_tensor_once(drawn):
    cover = torch.zeros(6, 4)
    for row, column, rows, columns in drawn:
        cover[row : row + rows, column : column + columns] += 1
    infos = [[shard(box[:2], box[2:], (3, 2))] for box in drawn]
    if cover[:3, :2].eq(1).all() and cover.sum() == 6:
        assert sum(len(assignment.write) for assignment in audit_shards(infos, None).assignments) == sum(
            b[2] > 0 for b in drawn
        )
    else:
        with pytest.raises(IncompleteCheckpointError, match="overlap or leave gaps"):
            audit_shards(infos, None)


def test_only_the_replicated_shards_are_fingerprinted():
    top, bottom = shard((0, 0), (2, 6)), shard((2, 0), (2, 6))
    assignments = audit_shards([[top], [bottom], [top]], None).assignments
    assert [len(assignment.fingerprint) for assignment in assignments] == [1, 0, 1]
    assert len(assignments[0].write + assignments[2].write) == len(assignments[1].write) == 1


def test_replicas_share_the_writing():
    written = audit(*(held(nn.Sequential(*(nn.RMSNorm(9) for _ in range(12)))) for _ in range(4)))
    assert [len(names) for names in written] == [3, 3, 3, 3]


def test_one_changed_bit_on_one_of_many_replicas_is_found_and_located():
    replicas = [trained() for _ in range(4)]
    model, optimizer = replicas[2]
    optimizer.state[model.head.weight]["exp_avg"].view(torch.int32)[1, 1] ^= 1
    with pytest.raises(KeyCollisionError, match=r"same name\n  optimizer\.state\.head\.weight\.exp_avg\n") as refusal:
        audit(*(held(*replica) for replica in replicas))
    assert str(refusal.value).startswith("ranks 0 and 2 ")
    assert "renumbered" not in str(refusal.value)


def test_replicas_must_agree_on_hyperparameters():
    replicas = [trained(), trained()]
    replicas[1][1].param_groups[0]["lr"] = 0.5
    with pytest.raises(KeyCollisionError, match=r"param_groups.*\.lr"):
        audit(*(held(*replica) for replica in replicas))


def test_the_first_replica_writes_the_buffers_that_may_differ():
    assert audit(held(statistics(0)), held(statistics(1))) == [list(statistics(0).state_dict()), []]


def test_buffers_may_not_differ_between_stages():
    first, second = nn.ModuleDict({"a": nn.Linear(1, 1)}), nn.ModuleDict({"b": nn.Linear(1, 1)})
    with pytest.raises(KeyCollisionError, match="running_mean"):
        audit(held([first, statistics(0)]), held([second, statistics(1)]))
    first["norm"], second["norm"] = statistics(0), statistics(1)
    with pytest.raises(KeyCollisionError, match=r"norm\.running_mean"):
        audit(held(first), held(second))
    with pytest.raises(KeyCollisionError, match="two parts of rank 0"):
        audit(held([statistics(0), statistics(1)]))


@pytest.mark.parametrize("state", [lambda n: {"calls": n}, torch.tensor], ids=["object", "tensor"])
def test_module_state_does_not_collapse_to_the_first_rank(state):
    audit(held(Counting(state(1))), held(Counting(state(1))))
    with pytest.raises(KeyCollisionError, match=r"(?s)_extra_state.*per_rank"):
        audit(held(Counting(state(1))), held(Counting(state(2))))


def test_weights_that_a_hook_renames_must_agree_too():
    replicas = [nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)]
    for replica in replicas:
        replica.register_state_dict_post_hook(lambda _, state, *__: state.update(w=state.pop("weight").half()))
    with pytest.raises(KeyCollisionError, match="\n  w\n"):
        audit(*map(held, replicas))


def test_a_value_that_differs_by_rank_is_kept_whole_or_refused():
    with pytest.raises(KeyCollisionError, match=r"(?s)data\.offset.*per_rank"):
        audit(*(held([], extra={"data": {"offset": rank, "epoch": 1}}) for rank in range(2)))
    written = audit(*(held([], per_rank={"offset": rank}, rank=rank) for rank in range(2)))
    assert written == [["per_rank.0.offset"], ["per_rank.1.offset"]]


@pytest.mark.parametrize(
    "extras",
    [[{"a.b": 1, "a": {"b": 1}}], [{"a": 1}, {"a": {"b": 2}}], [{"a": {"b": 2}}, {"a": {}}], [{"head.weight": 1}]],
)
def test_extra_values_that_would_overwrite_each_other_are_refused(extras):
    with pytest.raises(KeyCollisionError, match="name of its own"):
        audit(*(held(Net(), extra=extra) for extra in extras))


def test_a_tie_across_stages_is_written_once_with_its_moments():
    layout, parts = stages(Net(tied=True))
    optimizers = [torch.optim.Adam(part.parameters()) for (part,) in parts]
    for (part,), optimizer in zip(parts, optimizers, strict=True):
        sum(parameter.sum() for parameter in part.parameters()).backward()
        optimizer.step()
    written = Counter(n for names in audit(*map(held, parts, optimizers), layout=layout) for n in names)
    for key in ("{}.weight", "optimizer.state.{}.weight.exp_avg"):
        assert written[key.format("embed")] + written[key.format("head")] == 1


def test_a_tie_whose_copies_drifted_is_refused():
    layout, parts = stages(Net(tied=True))
    parts[1][0].head.weight.data[0, 0] += 1
    with pytest.raises(KeyCollisionError, match=r"(?s)tied\n  embed\.weight, head\.weight.*sum_gradients"):
        audit(*map(held, parts), layout=layout)
