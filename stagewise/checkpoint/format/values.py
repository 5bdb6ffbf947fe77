"""Values that are no tensors: written as ``torch.save`` archives, read without running code."""

import io
import pickle
import re
import threading
import types
from collections.abc import Callable
from functools import lru_cache
from typing import IO, Any

import torch

from stagewise.checkpoint.format import numpy_pickles, standard_pickles
from stagewise.errors import ConfigError, CorruptCheckpointError, StagewiseError, UnsupportedCheckpointError
from stagewise.names import printable

_SCALARS = (bool, int, float, str, type(None))
_PICKLE: Any = types.SimpleNamespace(__name__="pickle", Pickler=standard_pickles.Pickler)
_MAX_CACHED_CHARS = 256
_SAFE_GLOBALS_LOCK = threading.Lock()


def is_simple(value: object) -> bool:
    """Whether ``value`` is a scalar or a tuple of them, and so cannot change."""
    return type(value) in _SCALARS or (type(value) is tuple and all(type(item) in _SCALARS for item in value))


def encode(name: str, value: Any) -> bytes:
    """Serialize a value, having made sure that ``decode`` will accept it."""
    try:
        if is_simple(value) and len(spelling := repr(value)) <= _MAX_CACHED_CHARS:
            return _encode_simple(spelling, value)
        raw = _archive(value)
        decode(io.BytesIO(raw), name)
    except RecursionError:
        raise ConfigError(f"{printable(name)} is nested too deeply for Python's recursion limit. Flatten it.") from None
    except Exception as error:
        raise ConfigError(
            f"{printable(name)} holds {_culprit(error) or f'a {type(value).__name__} ({error})'}, which could not be "
            "loaded without running code. Save plain data (numbers, strings, containers, tensors, NumPy arrays), give "
            "the object state_dict() and load_state_dict(), or allow its class with "
            "torch.serialization.add_safe_globals()."
        ) from error
    return raw


def decode(stream: IO[bytes], where: str, device: str = "cpu") -> Any:
    """Read a ``torch.save`` archive with torch's restricted reader. On "meta", no tensor is read."""
    watched = _WatchedStream(stream)
    try:
        try:
            return _load(watched, [], device)
        except pickle.UnpicklingError:
            names = _further_globals(watched)
            if not names:
                raise
        more = standard_pickles.allowed_globals(names)
        if any(name.startswith("numpy.") for name in names):
            if not _user_trusts_numpy():
                _load(watched, more + numpy_pickles.STAND_INS, device)
            more += numpy_pickles.GLOBALS
        return _load(watched, more, device)
    except MemoryError:
        raise
    except Exception as error:  # A damaged archive can fail in any way.
        if watched.failure:
            raise watched.failure from watched.failure.__cause__
        if not isinstance(error, pickle.UnpicklingError | numpy_pickles.UnsafeArray):
            raise CorruptCheckpointError(f"{where} is not a readable torch.save archive.") from error
        raise UnsupportedCheckpointError(
            f"{where} holds {_culprit(error) or 'an object'}, and loading that could run code. It was not loaded. "
            "If it is an enum or a named tuple, import it first. Else, if you trust it, allow the class with "
            "torch.serialization.add_safe_globals()."
        ) from None


def _load(stream: Any, more: list[Any], device: str) -> Any:
    stream.seek(0)
    with _SAFE_GLOBALS_LOCK:
        allowed = torch.serialization.get_safe_globals()
        # The context forgets its classes on exit, so leave out those that the user has allowed.
        with torch.serialization.safe_globals([found for found in more if found not in allowed]):
            return torch.load(stream, map_location=device, weights_only=True)


def _further_globals(stream: Any) -> list[str]:
    """The classes and functions that an archive names beyond those that torch, or the user, allows."""
    stream.seek(0)
    with _SAFE_GLOBALS_LOCK:
        try:
            return torch.serialization.get_unsafe_globals_in_checkpoint(stream)
        except ValueError:  # torch's format from before zip archives.
            return []


def _user_trusts_numpy() -> bool:
    with _SAFE_GLOBALS_LOCK:
        return numpy_pickles.are_allowed(torch.serialization.get_safe_globals())


class _WatchedStream:
    """Remembers a failure of the storage, which torch's zip reader would report as a damaged archive."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.seek, self.tell, self.readline = stream.seek, stream.tell, stream.readline
        self.failure: StagewiseError | None = None

    def read(self, size: int = -1) -> bytes:
        return self._watch(self._stream.read, size)

    def readinto(self, buffer: Any) -> int:
        return self._watch(self._stream.readinto, buffer)

    def _watch(self, read: Callable[[Any], Any], argument: Any) -> Any:
        try:
            return read(argument)
        except StagewiseError as error:
            self.failure = error
            raise


@lru_cache(maxsize=256)
def _encode_simple(spelling: str, value: Any) -> bytes:
    """Hyperparameters repeat for each parameter. ``spelling`` keeps 1, 1.0 and True apart in the cache."""
    return _archive(value)


def _archive(value: Any) -> bytes:
    stream = io.BytesIO()
    torch.save(value, stream, pickle_module=_PICKLE)
    return stream.getvalue()


def _culprit(error: Exception) -> str | None:
    if isinstance(error, numpy_pickles.UnsafeArray):
        return "a NumPy object that is no plain array"
    found = re.search(r"GLOBAL (\S+)|holds (an object of \S+|a NumPy [^,]+),", str(error))
    return found and (found[2] or f"an object of {printable(found[1])}")
