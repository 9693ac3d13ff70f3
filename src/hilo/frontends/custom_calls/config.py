"""Reads a `backend_config` that holds MLIR's text for a dictionary of numbers, such as `{uplo = 76 : ui8}`."""

import re

from hilo.hlo import ops

_ENTRY = re.compile(r"(\w+) = (-?[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?|true|false)")
_TRUTHS = {"true": 1, "false": 0}


def numbers_in(op: ops.CustomCall) -> dict[str, float]:
    return {name: float(_TRUTHS.get(text, text)) for name, text in _ENTRY.findall(op.backend_config)}
