"""The one place that configures Numba, and the array names used in annotations."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Arrays: TypeAlias = dict[str, Array]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """Compile a loop that NumPy cannot express well. Division follows NumPy's rules and never raises."""
    return cast(_Function, numba.njit(cache=True, error_model="numpy", no_cfunc_wrapper=True)(function))


def resized(array: Array, rows: int) -> Array:
    """Return a copy of the array that is extended with zeros to `rows` rows."""
    grown = np.zeros((rows, *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    return grown
