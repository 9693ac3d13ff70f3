"""The calls behind `jnp.linalg`. Compiled code makes them directly, to SciPy's LAPACK, which JAX uses too."""

import ctypes
from collections.abc import Callable
from functools import lru_cache, partial

from hilo.frontends.custom_calls.lapack.call import RoutineCall
from hilo.frontends.custom_calls.lapack.routines import COMPLEX_NAMES, ROUTINES, Routine
from hilo.hlo import ops
from hilo.hlo.dtypes import DType
from hilo.hlo.registry import NativeTarget, TailoredTarget
from hilo.hlo.shape import Shape

PREFIXES = {"s": DType.F32, "d": DType.F64, "c": DType.C64, "z": DType.C128}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _in_scipy(name: str) -> int:
    from scipy.linalg import cython_blas, cython_lapack

    capsule = cython_lapack.__pyx_capi__.get(name) or cython_blas.__pyx_capi__[name]
    return _capsule_pointer(capsule, _capsule_name(capsule))


def target_for(name: str, routine: Routine, find: Callable[[str], int]) -> TailoredTarget:
    """`find` gives the address of a library's function by its name."""
    return TailoredTarget(partial(_tailor, name, routine, find))


@lru_cache(256)
def _tailor(
    name: str, routine: Routine, find: Callable[[str], int], op: ops.CustomCall, operands: tuple[Shape, ...]
) -> NativeTarget:
    from hilo.frontends.custom_calls.lapack.driver import compile_driver  # It loads LLVM.

    call = RoutineCall(op, operands, PREFIXES[name[0]])
    return compile_driver(name, find(name), call, routine(call))


TARGETS = {
    f"lapack_{name}_ffi": target_for(name, routine, _in_scipy)
    for prefix, dtype in PREFIXES.items()
    for stem, routine in ROUTINES.items()
    for name in [prefix + (COMPLEX_NAMES.get(stem, stem) if dtype.is_complex else stem)]
}
