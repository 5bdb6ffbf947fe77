"""NumPy arrays in other people's pickles.

NumPy trusts a pickle: ``ndarray(shape, "O", raw)`` turns bytes into pointers, and a dtype takes any flags and offsets.
So a value is first read with inert stand-ins, which accept only what pickling a plain array gives.
"""

import re
from typing import Any

import numpy as np

_RECONSTRUCT: Any = np.zeros(1).__reduce__()[0]
_SCALAR: Any = np.float32().__reduce__()[0]


class UnsafeArray(Exception):
    """The pickle asks NumPy for more than a plain array."""


class _Dtype:
    def __new__(cls, code: Any, align: Any = False, copy: Any = True) -> "_Dtype":
        _require(type(code) is str and re.fullmatch(r"b1|[iu][1248]|f[248]|c8|c16|[SU]\d{1,8}", code))
        return super().__new__(cls)

    def __init__(self, code: str, *_: Any) -> None:
        self._states = [np.dtype(order + code).__reduce__()[2] for order in "<>"]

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


def _require(condition: object) -> None:
    if not condition:
        raise UnsafeArray


_PAIRS: list[tuple[Any, Any]] = [
    (_Array, np.ndarray),
    (_Dtype, np.dtype),
    (_reconstruct, _RECONSTRUCT),
    (_scalar, _SCALAR),
]

GLOBALS: list[Any] = [*(real for _, real in _PAIRS), *{type(np.dtype(code)) for code in "?bhilqBHILQefdFDSU"}]
"""What torch's restricted reader needs for arrays and scalars of numbers or text."""

STAND_INS: list[Any] = [(stand_in, f"{real.__module__}.{real.__qualname__}") for stand_in, real in _PAIRS]
"""Their replacements, in the form that ``safe_globals`` takes."""


def are_allowed(allowed: list[Any]) -> bool:
    """Whether the user has told torch to trust NumPy's own classes. Stand-ins cannot be mixed with those."""
    return any(real in allowed for _, real in _PAIRS)
