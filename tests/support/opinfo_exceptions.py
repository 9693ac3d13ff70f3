"""The OpInfo operators that the device does not compile. One that is mended must leave these lists."""

REFUSED = {
    "sparse.mm.reduce": "NotImplementedError: Could not run",
    "sparse.sampled_addmm": "NotImplementedError: Could not run",
    "to_sparse": "which the device cannot hold",
}
"""The device makes no sparse tensor from a dense one, and holds none in CSR. With each, a part of its error."""

_ALWAYS_FALL_BACK = {
    *("_segment_reduce.lengths", "_segment_reduce.offsets", "argwhere", "as_strided_scatter", "bincount", "chalf"),
    *("cholesky", "combinations", "geqrf", "hash_tensor", "histogram", "histogramdd", "igamma", "igammac"),
    *("linalg.cholesky", "linalg.cholesky_ex", "linalg.cond", "linalg.det", "linalg.eig", "linalg.eigh"),
    *("linalg.eigvals", "linalg.eigvalsh", "linalg.householder_product", "linalg.inv", "linalg.inv_ex"),
    *("linalg.ldl_factor", "linalg.ldl_factor_ex", "linalg.ldl_solve", "linalg.lstsq", "linalg.lstsq.grad_oriented"),
    *("linalg.lu", "linalg.lu_factor", "linalg.lu_factor_ex", "linalg.matrix_rank"),
    *("linalg.matrix_rank.hermitian", "linalg.pinv", "linalg.pinv.hermitian", "linalg.pinv.singular", "linalg.qr"),
    *("linalg.slogdet", "linalg.solve", "linalg.solve_ex", "linalg.svd", "linalg.svdvals", "linalg.tensorinv"),
    *("linalg.tensorsolve", "logdet", "lu", "lu_unpack", "masked_select", "matrix_exp"),
    *("nn.functional.ctc_loss", "nonzero", "norm.nuc", "ormqr", "pinverse", "qr", "special.airy_ai"),
    *("special.bessel_j0", "special.bessel_j1", "special.bessel_y0", "special.bessel_y1"),
    *("special.modified_bessel_k0", "special.modified_bessel_k1", "special.ndtri"),
    *("special.scaled_modified_bessel_k0", "special.scaled_modified_bessel_k1", "svd", "to_sparse", "unique"),
    "unique_consecutive",
}
_FALL_BACK_IN = {
    "_upsample_bilinear2d_aa": ["uint8"],
    "complex": ["float16"],
    "linalg.lu_solve": ["complex64", "gradients"],
    "linalg.norm.subgradients_at_zero": ["float32", "float64", "complex64", "non-contiguous", "gradients"],
    "logaddexp": ["complex64"],
    "logcumsumexp": ["complex64"],
    "lu_solve": ["complex64", "gradients"],
    "masked_fill": ["gradients"],
    "nn.functional.interpolate.bicubic": ["uint8"],
    "nn.functional.interpolate.bilinear": ["uint8"],
    "nn.functional.multilabel_margin_loss": ["gradients"],
    "nn.functional.upsample_bilinear": ["uint8"],
    "prod": ["gradients"],
}


def falls_back(label, sweep_name):
    return label in _ALWAYS_FALL_BACK or sweep_name in _FALL_BACK_IN.get(label, ())
