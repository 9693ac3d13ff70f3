"""Targets for the custom calls that programs from JAX and StableHLO's test suite make."""

from hilo.frontends.custom_calls import checks, lapack, sparse
from hilo.hlo.registry import provide_custom_call


def provide_targets() -> None:
    for name, target in (checks.TARGETS | lapack.TARGETS | sparse.TARGETS).items():
        provide_custom_call(name, target)
