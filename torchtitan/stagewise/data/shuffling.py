"""The order in which samples are visited: a pure function of seed, epoch and place."""

import struct
from dataclasses import dataclass

import xxhash

_ROUNDS = 6
_ROUND_INPUT = struct.Struct("<4Q")


@dataclass(frozen=True)
class Order:
    """A permutation for each epoch that needs no table, so that any place in it is found in constant time.

    A checkpoint's position means something only under this very function. It therefore rests on a hash with a fixed
    specification, and not on a random generator whose output may change with a library's version.
    """

    seed: int
    shuffle: bool

    def item_at(self, place: int, count: int, epoch: int) -> int:
        """Which of ``count`` items comes at ``place`` in an epoch."""
        if not self.shuffle:
            return place
        half_bits = ((count - 1).bit_length() + 1) // 2
        # The network permutes up to four times too many numbers. Following its cycles leads back into range.
        while (place := self._feistel(place, half_bits, epoch)) >= count:
            pass
        return place

    def _feistel(self, number: int, half_bits: int, epoch: int) -> int:
        mask = (1 << half_bits) - 1
        left, right = number >> half_bits, number & mask
        for step in range(_ROUNDS):
            noise = xxhash.xxh3_64_intdigest(_ROUND_INPUT.pack(self.seed % 2**64, epoch, step, right))
            left, right = right, (left + noise) & mask
        return left << half_bits | right
