"""The kernel for `dft`."""

from hilo.targets.cpu.fourier.kernel import emit_dft, suits_kernel

__all__ = ["emit_dft", "suits_kernel"]
