"""The state of torch's generators on one rank, as a value for ``per_rank``."""

from collections.abc import Mapping

import torch


def random_state(device: torch.device) -> dict[str, torch.Tensor]:
    """The state of the CPU's generator and of that of ``device``."""
    state = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore_random_state(state: Mapping[str, torch.Tensor], device: torch.device) -> bool:
    """Put back what ``random_state`` gave. False, with nothing changed, if that was for another kind of device."""
    if state.keys() != {"cpu", device.type}:
        return False
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state[device.type], device)
    return True
