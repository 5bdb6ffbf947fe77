"""Values that are no tensors: written as ``torch.save`` archives, read without running code."""

import io
import pickle
import re
import threading
from functools import lru_cache
from typing import IO, Any

import numpy as np
import torch

from stagewise.errors import ConfigError, CorruptCheckpointError, UnsupportedCheckpointError
from stagewise.names import printable

_SCALARS = (bool, int, float, str, type(None))
_ALSO_SAFE: list[Any] = [
    bytes,
    frozenset,
    io.BytesIO,
    np.ndarray,
    np.dtype,
    np.zeros(1).__reduce__()[0],
    np.float32().__reduce__()[0],
    *{type(np.dtype(code)) for code in "?bhilqBHILQefdFDSU"},
]
_SAFE_GLOBALS_LOCK = threading.Lock()


def is_simple(value: object) -> bool:
    """Whether ``value`` is a scalar or a tuple of them, and so cannot change."""
    return type(value) in _SCALARS or (type(value) is tuple and all(type(item) in _SCALARS for item in value))


def encode(name: str, value: Any) -> bytes:
    """Serialize a value, having made sure that ``decode`` will accept it."""
    if is_simple(value):
        return _encode_simple(repr(value), value)
    try:
        raw = _archive(value)
        decode(io.BytesIO(raw), name)
    except Exception as error:
        raise ConfigError(
            f"{printable(name)} holds {_culprit(error) or f'a {type(value).__name__}'}, which could not be loaded "
            "without running code. Save plain data (numbers, strings, bytes, lists, dicts, tensors, NumPy arrays), "
            "or allow the class with torch.serialization.add_safe_globals()."
        ) from error
    return raw


def decode(stream: IO[bytes], where: str, device: str = "cpu") -> Any:
    """Read a ``torch.save`` archive with torch's restricted reader. On "meta", no tensor is read."""
    try:
        with _SAFE_GLOBALS_LOCK:
            # The context forgets its classes on exit, so leave out those that the user has allowed.
            allowed = torch.serialization.get_safe_globals()
            with torch.serialization.safe_globals([found for found in _ALSO_SAFE if found not in allowed]):
                return torch.load(stream, map_location=device, weights_only=True)
    except pickle.UnpicklingError as error:
        raise UnsupportedCheckpointError(
            f"{where} holds {_culprit(error) or 'an object'}, and loading that could run code. It was not loaded. "
            "If you trust it, allow the class with torch.serialization.add_safe_globals()."
        ) from None
    except (RuntimeError, EOFError, ValueError, KeyError, IndexError) as error:
        raise CorruptCheckpointError(f"{where} is not a readable torch.save archive.") from error


@lru_cache(maxsize=256)
def _encode_simple(spelling: str, value: Any) -> bytes:
    """Hyperparameters repeat for each parameter. ``spelling`` keeps 1, 1.0 and True apart in the cache."""
    return _archive(value)


def _archive(value: Any) -> bytes:
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()


def _culprit(error: Exception) -> str | None:
    found = re.search(r"GLOBAL (\S+)|holds (an object of \S+),", str(error))
    return found and (found[2] or f"an object of {printable(found[1])}")
