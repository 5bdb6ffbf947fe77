import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from torchtitan.stagewise.data.shuffling import Order


def permutation(seed, count, epoch=0):
    return [Order(seed, shuffle=True).item_at(place, count, epoch) for place in range(count)]


@given(st.integers(-(2**70), 2**70), st.integers(1, 300), st.integers(0, 10**6))
def test_every_epoch_visits_every_item_once(seed, count, epoch):
    assert sorted(permutation(seed, count, epoch)) == list(range(count))


def test_seeds_and_epochs_give_unrelated_orders():
    orders = [range(2000), permutation(0, 2000), permutation(1, 2000), permutation(0, 2000, epoch=1)]
    assert np.abs(np.corrcoef(orders) - np.eye(4)).max() < 0.1


def test_a_place_in_a_trillion_items_is_found_without_a_table():
    items = {Order(0, shuffle=True).item_at(10**12 - n, 10**12, epoch=3) for n in range(1, 101)}
    assert len(items) == 100
    assert min(items) < 10**11 < 9 * 10**11 < max(items) < 10**12


def test_the_order_that_saved_positions_refer_to_does_not_change():
    assert permutation(seed=0, count=10) == [3, 6, 8, 1, 4, 5, 2, 7, 9, 0]
