"""The generators that a model's forward may draw from: torch's, Python's and NumPy's."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

RandomState = Mapping[str, Any]
"""By generator. The states are plain data, which compares with ``==``."""


def random_state(device: torch.device) -> RandomState:
    kind, keys, *rest = np.random.get_state()
    state = {
        "torch": torch.get_rng_state().numpy().tobytes(),
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tobytes(), *rest),
    }
    if device.type != "cpu":
        state["device"] = torch.get_device_module(device).get_rng_state(device).numpy().tobytes()
    return state


def set_random_state(state: RandomState, device: torch.device) -> None:
    """Set the generators that ``state`` names."""
    if "torch" in state:
        torch.set_rng_state(_as_tensor(state["torch"]))
    if "device" in state:
        torch.get_device_module(device).set_rng_state(_as_tensor(state["device"]), device)
    if "python" in state:
        random.setstate(state["python"])
    if "numpy" in state:
        kind, keys, position, has_normal, normal = state["numpy"]
        np.random.set_state((kind, np.frombuffer(keys, np.uint32), position, has_normal, normal))


def seed_generators(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
