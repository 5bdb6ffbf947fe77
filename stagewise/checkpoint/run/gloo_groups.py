"""One gloo group for a process's ``Checkpointer`` and schedules: a group costs a connection to every other rank."""

import contextlib
import itertools
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from stagewise.checkpoint.collectives import FIRST_FREE_TAG, Collectives, lost_contact_as_error, new_gloo_group


class Channel:
    """Small agreements by messages with a tag of their own, so another thread may run collectives on the same group."""

    def __init__(self, collectives: Collectives, tag: int, timeout: timedelta) -> None:
        self._collectives, self._tag, self._timeout = collectives, tag, timeout

    def max(self, number: int) -> int:
        """The highest of the ranks' numbers. In each round, a rank hears of twice as many."""
        rank, size, group = self._collectives.rank, self._collectives.size, self._collectives.group
        highest, distance = int(number), 1
        with lost_contact_as_error(self._collectives):
            while distance < size:
                sent, heard = torch.tensor([highest], device="cpu"), torch.tensor([0], device="cpu")
                receiving = dist.irecv(heard, group=group, group_src=(rank - distance) % size, tag=self._tag)
                sending = dist.isend(sent, group=group, group_dst=(rank + distance) % size, tag=self._tag)
                for work in filter(None, (receiving, sending)):
                    work.wait(self._timeout)
                highest, distance = max(highest, int(heard)), distance * 2
        return highest


class GlooGroup:
    """All ranks, on a group that training does not use. It lives while anyone uses it."""

    def __init__(self, timeout: timedelta) -> None:
        with_others = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        self.world = dist.group.WORLD if with_others else None
        self.timeout = timeout
        self.collectives = Collectives(new_gloo_group(timeout) if with_others else None)
        self.users = 0
        self.had_owner = False
        self._tags = itertools.count(FIRST_FREE_TAG)

    def new_channel(self) -> Channel:
        return Channel(self.collectives, next(self._tags), self.timeout)


_in_use: list[GlooGroup] = []


@contextlib.contextmanager
def gloo_group(timeout: timedelta, *, own_collectives: bool) -> Iterator[GlooGroup]:
    """Join a group, or create one. It is collective.

    Anyone may open channels on a group, but only one user in its life runs collectives: one that ended in an error may
    have left the ranks at different calls.
    """
    group = next((each for each in _in_use if _can_join(each, timeout, own_collectives)), None) or GlooGroup(timeout)
    if not group.users and group.world:
        _in_use.append(group)
    group.users += 1
    group.had_owner |= own_collectives
    try:
        yield group
    finally:
        group.users -= 1
        if not group.users and group.world:
            _in_use.remove(group)
            if group.world is dist.group.WORLD:
                dist.destroy_process_group(group.collectives.group)


def _can_join(group: GlooGroup, timeout: timedelta, own_collectives: bool) -> bool:
    is_sound = group.world is dist.group.WORLD and not group.collectives.is_disconnected
    return is_sound and group.timeout == timeout and not (own_collectives and group.had_owner)
