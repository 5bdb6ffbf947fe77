"""NumPy's arrays and random generators in other people's pickles.

NumPy trusts a pickle: ``ndarray(shape, "O", raw)`` turns bytes into pointers, a dtype takes any flags and offsets, and
a generator any position in its buffer. So a value is first read with inert stand-ins, which accept only what pickling a
plain array or a generator gives.
"""

import re
from typing import Any

import numpy as np

_RECONSTRUCT: Any = np.zeros(1).__reduce__()[0]
_SCALAR: Any = np.float32().__reduce__()[0]
_BIT_GENERATORS = (np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64)
_LAST_POSITIONS = {"pos": 624, "buffer_pos": 4}
"""Of MT19937 and of Philox."""


class UnsafeArray(Exception):
    """The pickle asks NumPy for more than a plain array."""


def reduce_dtype(dtype: np.dtype[Any]) -> Any:
    """Times and records are spelled out for NumPy's constructor, which checks them as ``__setstate__`` does not."""
    if dtype.kind in "mM":
        return np.dtype, (dtype.str,)
    if dtype.names and np.dtype(dtype.descr) == dtype:
        return np.dtype, (dtype.descr,)
    return NotImplemented


class _Dtype:
    def __init__(self, code: Any, align: Any = False, copy: Any = True) -> None:
        self._states = []
        if type(code) is str and re.fullmatch(r"b1|[iu][1248]|f[248]|c8|c16|[SU]\d{1,8}", code):
            self._states = [np.dtype(order + code).__reduce__()[2] for order in "<>"]

    def __new__(cls, code: Any, align: Any = False, copy: Any = True) -> "_Dtype":
        _require(type(code) in (str, list) and not np.dtype(code).hasobject)
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        _require(state in self._states)


class _Array:
    def __new__(cls, *_: Any) -> "_Array":
        raise UnsafeArray

    def __setstate__(self, state: Any) -> None:
        """NumPy itself checks the length of the bytes against the shape and the dtype."""


def _reconstruct(kind: Any, shape: Any, code: Any) -> _Array:
    _require((kind, shape, code) == (_Array, (0,), b"b"))
    return object.__new__(_Array)


def _scalar(dtype: Any, raw: Any) -> object:
    _require(type(dtype) is _Dtype and type(raw) is bytes)
    return object()


class _Generator:
    def __new__(cls, *_: Any) -> Any:
        raise UnsafeArray

    def __setstate__(self, state: Any) -> None:
        if type(state) is tuple and len(state) == 2:  # The second is the seed sequence.
            state = state[0]
        _require(type(state) is dict)
        for level in (state, state.get("state")):
            _require(type(level) is dict and all(type(key) is str for key in level))
            for key, last in _LAST_POSITIONS.items():
                _require(type(level.get(key, 0)) is int and 0 <= level.get(key, 0) <= last)


class _SeedSequence(_Generator):
    def __setstate__(self, state: Any) -> None:
        """It has only Python objects."""


def _generator(*_: Any) -> _Generator:
    return object.__new__(_Generator)


def _seed_sequence(*_: Any) -> _SeedSequence:
    return object.__new__(_SeedSequence)


def _require(condition: object) -> None:
    if not condition:
        raise UnsafeArray


_PAIRS: list[tuple[Any, Any]] = [
    (_Array, np.ndarray),
    (_Dtype, np.dtype),
    (_reconstruct, _RECONSTRUCT),
    (_scalar, _SCALAR),
    *((_Generator, kind) for kind in _BIT_GENERATORS),
    (_generator, np.random.PCG64(0).__reduce__()[0]),
    (_generator, np.random.default_rng(0).__reduce__()[0]),
    (_generator, np.random.RandomState(0).__reduce__()[0]),
    (_SeedSequence, np.random.SeedSequence),
    (_seed_sequence, np.random.SeedSequence(0).__reduce__()[0]),
]

GLOBALS: list[Any] = [
    *(real for _, real in _PAIRS),
    *{type(np.dtype(code)) for code in "?bhilqBHILQefdgFDGSUVMm"},
    np.random.RandomState,
]
"""What torch's restricted reader needs for generators, and for arrays and scalars that hold no Python objects."""

STAND_INS: list[Any] = [(stand_in, f"{real.__module__}.{real.__qualname__}") for stand_in, real in _PAIRS]
"""Their replacements, in the form that ``safe_globals`` takes."""


def are_allowed(allowed: list[Any]) -> bool:
    """Whether the user has told torch to trust NumPy's own classes. Stand-ins cannot be mixed with those."""
    return any(real in allowed for _, real in _PAIRS)
