"""Runs a program with bounded sizes: pads its arguments to their bounds, and cuts its results to their sizes."""

import os
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np

from hilo.errors import ArgumentError
from hilo.hlo.module import Module
from hilo.hlo.shape import Shape
from hilo.reference.values import Array, flatten, sizes_of, unflatten
from hilo.runtime.arguments import by_position, flatten_arguments, input_names, leaf_names
from hilo.runtime.interface import Executable


class BoundedExecutable(Executable):
    """`compile` is given the module without bounds."""

    module: Module

    def __init__(self, module: Module, compile: Callable[[Module], Any]) -> None:
        from hilo.passes.expand import ResolveBounds  # Programs without bounds need not wait for the passes to load.

        self.module, self._run = module, compile(ResolveBounds()(module))
        self.infeed, self.outfeed, self.channels = self._run.infeed, self._run.outfeed, self._run.channels
        self.target, self.input_names = self._run.target, input_names(module)
        self._parameters = Shape.tuple_of(parameter.shape for parameter in module.entry.parameters)

    def save(self, path: str | os.PathLike[str]) -> None:
        self._run._save_as(path, self.module)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        arguments = by_position(self.input_names, arguments, named) if named else arguments
        shapes = self._parameters.elements
        given = list(zip(flatten_arguments(arguments, shapes), self._parameters.leaves(), leaf_names(shapes)))
        padded = unflatten(self._parameters, (_padded(*leaf) for leaf in given))
        value, *sizes = self._run(*padded, *(x.shape[d] for x, leaf, _ in given for d in sorted(leaf.bounded)))
        limits = map(slice, map(int, sizes))
        leaves: list[Any] = flatten(value)
        cut = (x if x is None else x[..., *islice(limits, x.ndim)] for x in leaves)
        return unflatten(self.module.entry.root.shape, cut)


def _padded(array: Array, shape: Shape, name: str) -> Array:
    if not shape.bounded:
        return array
    bounds = dict(zip(shape.bounded, sizes_of(tuple(shape.dims[d] for d in shape.bounded))))
    if array.ndim != shape.rank or any(array.shape[d] > bound for d, bound in bounds.items()):
        raise ArgumentError(f"Expected {name} to be {shape.without_layout()}, not {array.dtype}{list(array.shape)}.")
    return np.pad(array, [(0, bounds.get(d, size) - size) for d, size in enumerate(array.shape)])
