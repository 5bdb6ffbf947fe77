"""Random state that follows from the job's seed, and that a checkpoint can restore."""

import secrets
from collections.abc import Mapping

import torch
import xxhash

from stagewise.checkpoint import Collectives


def shared_seed(configured: int | None) -> int:
    """The configured seed, or a random one that all ranks share."""
    return configured if configured is not None else Collectives().broadcast(secrets.randbits(63))


def reseed(*facts: int | str) -> None:
    """Seed the CPU's and the devices' generators from ``facts``. Different facts give unrelated streams."""
    torch.manual_seed(xxhash.xxh3_64_intdigest(repr(facts).encode()) >> 1)


def random_state(device: torch.device) -> dict[str, torch.Tensor]:
    state = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore_random_state(state: Mapping[str, torch.Tensor], device: torch.device) -> bool:
    """False, with nothing changed, if the state was saved on another kind of device."""
    if state.keys() != {"cpu", device.type}:
        return False
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state[device.type], device)
    return True
