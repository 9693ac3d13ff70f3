"""Ops that combine values across replicas. An empty `replica_groups` is one group of them all."""

from dataclasses import field

from hilo.hlo.dims import Dim, exact_quotient
from hilo.hlo.dtypes import DType
from hilo.hlo.module import Computation
from hilo.hlo.op import Op, one_or_tuple
from hilo.hlo.ops.host import Groups, HostCall
from hilo.hlo.shape import Shape

_TICKET = Shape(DType.S64)


class ReplicaId(HostCall, name="replica-id"):
    def infer(self) -> Shape:
        return Shape(DType.U32)


class PartitionId(HostCall, name="partition-id"):
    def infer(self) -> Shape:
        return Shape(DType.U32)


class Collective(HostCall):
    channel_id: int | None = field(default=None, kw_only=True)

    @property
    def participants(self) -> Groups:
        raise NotImplementedError

    def infer(self, first: Shape, *rest: Shape) -> Shape:
        self.require(all(i >= 0 for group in self.participants for i in group), "cannot name a negative replica")
        for x in (first, *rest):
            self.require_kind(x)
        return one_or_tuple([self.result_for(x) for x in (first, *rest)])

    def result_for(self, x: Shape) -> Shape:
        return Shape(x.dtype, x.dims)


class GroupCollective(Collective):
    replica_groups: Groups = field(default=(), kw_only=True)
    constrain_layout: bool = field(default=False, kw_only=True)

    @property
    def participants(self) -> Groups:
        return self.replica_groups

    @property
    def group_size(self) -> int:
        return len(self.replica_groups[0]) if self.replica_groups else 1

    def infer(self, first: Shape, *rest: Shape) -> Shape:
        members = [i for group in self.replica_groups for i in group]
        self.require(len(set(members)) == len(members), "names a replica twice")
        return super().infer(first, *rest)

    def share_of(self, x: Shape, dimension: int) -> Dim:
        self.require_dimensions("its dimension", [dimension], x.rank)
        divides = exact_quotient(x.dims[dimension], self.group_size) is not None
        self.require(divides, "cannot divide dimension {} of {} among {} replicas", dimension, x, self.group_size)
        return x.dims[dimension] // self.group_size


class Combining(GroupCollective):
    to_apply: Computation
    use_global_device_ids: bool = field(default=False, kw_only=True)

    def result_for(self, x: Shape) -> Shape:
        scalar = Shape(self.to_apply.root.shape.dtype)
        self.require_kind(scalar, x.dtype.kind)
        self.require_signature(self.to_apply, [scalar] * 2, scalar)
        return Shape(x.dtype, x.dims)


class AllReduce(Combining, name="all-reduce"): ...


class ReduceScatter(Combining, name="reduce-scatter"):
    dimension: int

    def result_for(self, x: Shape) -> Shape:
        return _resized(super().result_for(x), self.dimension, self.share_of(x, self.dimension))


class AllGather(GroupCollective, name="all-gather"):
    dimension: int
    use_global_device_ids: bool = False

    def result_for(self, x: Shape) -> Shape:
        self.require_dimensions("its dimension", [self.dimension], x.rank)
        return _resized(x, self.dimension, x.dims[self.dimension] * self.group_size)


class AllToAll(GroupCollective, name="all-to-all"):
    """Exchanges the slices along the one dimension in `dimensions`; or with none, the operands, giving a tuple."""

    dimensions: tuple[int, ...] = ()

    def infer(self, first: Shape, *rest: Shape) -> Shape:
        shape = super().infer(first, *rest)
        self.require(len(self.dimensions) <= 1, "splits at most one dimension")
        for x in (first, *rest) if self.dimensions else ():
            self.share_of(x, self.dimensions[0])
        return shape if self.dimensions or rest else Shape.tuple_of([shape])


class CollectiveBroadcast(GroupCollective, name="collective-broadcast"):
    """Every replica of a group gets the value of the group's first."""


class CollectivePermute(Collective, name="collective-permute"):
    """A replica that is no pair's target gets zeros."""

    source_target_pairs: Groups

    @property
    def participants(self) -> Groups:
        return self.source_target_pairs

    def result_for(self, x: Shape) -> Shape:
        self.require_pairs(self.source_target_pairs)
        return super().result_for(x)


class Beginning(Collective):
    """Copies its operands and starts on them in the background. Unlike XLA's `-start` ops, it gives a ticket."""

    def infer(self, first: Shape, *rest: Shape) -> Shape:
        super().infer(first, *rest)
        return _TICKET


class BeginAllReduce(Beginning, AllReduce, name="begin-all-reduce"): ...


class BeginReduceScatter(Beginning, ReduceScatter, name="begin-reduce-scatter"): ...


class BeginAllGather(Beginning, AllGather, name="begin-all-gather"): ...


class BeginAllToAll(Beginning, AllToAll, name="begin-all-to-all"): ...


class BeginCollectiveBroadcast(Beginning, CollectiveBroadcast, name="begin-collective-broadcast"): ...


class BeginCollectivePermute(Beginning, CollectivePermute, name="begin-collective-permute"): ...


class EndCollective(HostCall, name="end-collective"):
    """Waits for the collective with this ticket."""

    shape: Shape
    from_result = ("shape",)

    def infer(self, ticket: Shape) -> Shape:
        self.require_match("its operand", ticket, _TICKET)
        return self.shape


BEGINNINGS: dict[type[Op], type[Beginning]] = {
    AllReduce: BeginAllReduce,
    ReduceScatter: BeginReduceScatter,
    AllGather: BeginAllGather,
    AllToAll: BeginAllToAll,
    CollectiveBroadcast: BeginCollectiveBroadcast,
    CollectivePermute: BeginCollectivePermute,
}
"""Each collective, and the op that only begins it."""


def _resized(x: Shape, dimension: int, size: Dim) -> Shape:
    return Shape(x.dtype, (*x.dims[:dimension], size, *x.dims[dimension + 1 :]))
