"""Composite operators that hilo splits up in its own way. Each is given torch's way first, for the other cases."""

from hilo.frontends.torch.lowerings.composites import attention, packing, recurrent, spectra  # noqa: F401
from hilo.frontends.torch.lowerings.composites.table import COMPOSITES

__all__ = ["COMPOSITES"]
