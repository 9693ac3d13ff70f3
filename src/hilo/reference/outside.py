"""Ops that reach beyond the program: the host, other replicas, and random numbers."""

import functools

import numpy as np

from hilo.hlo import ops
from hilo.hlo.builder import Builder
from hilo.hlo.module import Computation
from hilo.hlo.shape import Shape
from hilo.hlo.special import random
from hilo.reference.rules import RULES, Step, rule
from hilo.reference.values import TOKEN_VALUE, Array, Value, sizes_of, unflatten

RULES[ops.SendDone] = lambda step, transfer: TOKEN_VALUE


@rule(ops.CustomCall, ops.Infeed, ops.Outfeed, ops.Send, ops.RecvDone, ops.Trace, ops.RngGetAndUpdateState)
@rule(*ops.BEGINNINGS, *ops.BEGINNINGS.values(), ops.EndCollective, ops.ReplicaId, ops.PartitionId)
def host_call(step: Step, *operands: Value) -> Value:
    return step.machine.host(step.node, operands)


@rule(ops.Recv)
def zeros(step: Step, *operands: Value) -> Value:
    shape = step.node.shape
    return unflatten(shape, (np.zeros(sizes_of(leaf.dims), leaf.dtype.numpy) for leaf in shape.leaves()))


@functools.lru_cache(maxsize=64)
def _definition(op: ops.Rng | ops.RngBitGenerator, shapes: tuple[Shape, ...]) -> Computation:
    if isinstance(op, ops.Rng):
        return Builder().computation(op.name, shapes, lambda b, *operands: random.rng(b, op, *operands))
    return Builder().computation(op.name, shapes, lambda b, state: random.rng_bit_generator(b, op, state))


@rule(ops.Rng, ops.RngBitGenerator)
def random_numbers(step: Step, *operands: Array) -> Value:
    return step.machine.call(_definition(step.op, tuple(x.shape for x in step.node.operands)), operands)
