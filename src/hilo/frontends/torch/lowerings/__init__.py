"""The one table of ATen lowerings, a file for each family of operators. Importing a family fills in its part."""

from hilo.frontends.torch.lowerings import (  # noqa: F401
    activations,
    adaptive_pooling,
    arithmetic,
    assembly,
    attention,
    bags,
    collectives,
    convolution,
    distances,
    factories,
    foreach,
    fourier,
    grid_sampling,
    grouped_products,
    indexing,
    interpolation,
    layers,
    logic,
    losses,
    maths,
    normalization,
    optimizers,
    patches,
    pooling,
    products,
    random,
    recurrences,
    reductions,
    scans,
    softmax,
    sorting,
    special,
    triangular,
)
from hilo.frontends.torch.lowerings.array import RuntimeScalar
from hilo.frontends.torch.lowerings.context import Check, Context
from hilo.frontends.torch.lowerings.decompositions import decomposition
from hilo.frontends.torch.lowerings.meta_kernels import META_KERNELS
from hilo.frontends.torch.lowerings.table import LOWERINGS, Declined, Lowering

__all__ = ["LOWERINGS", "META_KERNELS", "Check", "Context", "Declined", "Lowering", "RuntimeScalar", "decomposition"]
