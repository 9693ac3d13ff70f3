"""Runs the buffer form on real bytes, with the reference interpreter in place of each kernel."""

import numpy as np

from hilo.buffers.program import Allocation, Branch, Launch, Loop, Move, Space
from hilo.hlo.dims import evaluate
from hilo.hlo.dtypes import DType
from hilo.hlo.module import Instruction
from hilo.hlo.specialise import Specialiser
from hilo.reference.interpreter import evaluate_instruction
from hilo.reference.memory import from_memory, to_memory
from hilo.reference.values import TOKEN_VALUE, flatten, unflatten

GARBAGE = 0xA5


def simulate(module, program, arguments, sizes, spent=()):
    """The leaves of the result. Fails if it writes to a constant, or to an argument that is not donated or spent."""
    machine = _Machine(program, sizes)
    donated = {alias.parameter for alias in module.aliases}
    for number, (array, shape) in enumerate(zip(flatten(tuple(arguments)), program.arguments)):
        memory = to_memory(array, machine.specialised(shape))
        machine.allocate(Allocation(Space.ARGUMENT, number), memory, writable=number in donated or number in spent)
    machine.run(program.steps)
    homes = {alias.result: Allocation(Space.ARGUMENT, alias.parameter) for alias in module.aliases}
    return tuple(
        machine.read(homes.get(number, Allocation(Space.RESULT, number)), 0, shape)
        for number, shape in enumerate(program.results)
    )


def all_steps(steps):
    for step in steps:
        yield step
        if isinstance(step, Loop | Branch):
            for block in step.branches if isinstance(step, Branch) else (step.condition, step.body):
                yield from all_steps(block)


class _Machine:
    def __init__(self, program, sizes):
        self.sizes, self.specialised, self.memory = sizes, Specialiser(sizes), {}
        blocks = {Allocation(Space.RESULT, number): shape.byte_size for number, shape in enumerate(program.results)}
        for allocation, size in {**blocks, Allocation(Space.TEMPORARY): program.temporary_bytes}.items():
            self.allocate(allocation, np.full(evaluate(size, sizes), GARBAGE, np.uint8), writable=True)
        for number, literal in enumerate(program.constants):
            self.allocate(Allocation(Space.CONSTANT, number), literal.array, writable=False)

    def allocate(self, allocation, array, writable):
        self.memory[allocation] = np.frombuffer(bytearray(array.tobytes()) if writable else array.tobytes(), np.uint8)

    def view(self, allocation, offset, shape):
        shape = self.specialised(shape)
        block = self.memory[allocation][evaluate(offset, self.sizes) :][: shape.byte_size]
        return block.view(shape.dtype.numpy).reshape(shape.physical_dims)

    def read(self, allocation, offset, shape):
        if not shape.is_array:
            return TOKEN_VALUE
        return from_memory(self.view(allocation, offset, shape), self.specialised(shape)).copy()

    def load(self, buffer):
        return self.read(buffer.allocation, buffer.offset, buffer.shape)

    def store(self, buffer, array):
        if buffer.shape.is_array:
            memory = to_memory(array, self.specialised(buffer.shape))
            self.view(buffer.allocation, buffer.offset, buffer.shape)[...] = memory

    def run(self, steps):
        for step in steps:
            match step:
                case Launch(node, operands, results):
                    leaves = map(self.load, operands)
                    values = [unflatten(x.shape, leaves) for x in node.operands]
                    inputs = [Instruction(x.op, (), self.specialised(x.shape)) for x in node.operands]
                    sized = Instruction(self.specialised(node.op), tuple(inputs), self.specialised(node.shape))
                    for buffer, array in zip(results, flatten(evaluate_instruction(sized, values)), strict=True):
                        self.store(buffer, array)
                case Move(source, destination):
                    self.store(destination, self.load(source))
                case Loop(condition, predicate, body):
                    while self.run(condition) or self.load(predicate):
                        self.run(body)
                case Branch(selector, branches):
                    value = self.load(selector)
                    index = int(not value) if selector.shape.dtype is DType.PRED else int(value)
                    self.run(branches[index if 0 <= index < len(branches) else -1])
