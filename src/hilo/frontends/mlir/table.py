"""The one table of which MLIR op is which of hilo's, used in both directions."""

from dataclasses import dataclass

from jaxlib.mlir.dialects import stablehlo

from hilo.frontends.mlir import attributes as a
from hilo.frontends.mlir.attributes import BOOL, F32, GROUPS, I32, I64, LIST, TEXT, Plain, Spelling, enumeration
from hilo.frontends.mlir.precision import ACCURACY, ALGORITHM, PRECISION
from hilo.hlo import ops
from hilo.hlo.op import OPS, Op

DIALECTS = ("stablehlo", "mhlo", "chlo")


@dataclass(frozen=True, slots=True)
class OpMapping:
    """`regions` names the fields that are the op's regions, in order."""

    op: type[Op]
    name: str
    spellings: tuple[Spelling, ...] = ()
    regions: tuple[str, ...] = ()


def _row(op: type[Op], name: str, *spellings: Spelling, regions: tuple[str, ...] = ()) -> OpMapping:
    return OpMapping(op, name if name.startswith(DIALECTS) else f"stablehlo.{name}", spellings, regions)


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


_APPLIED = ("to_apply",)
_DIMENSION, _DIMENSIONS = Plain("dimension", I64), Plain("dimensions", LIST)
_SORTED = Plain("indices_are_sorted", BOOL)
_BATCH_NORM = Plain("epsilon", F32), Plain("feature_index", I64)
_POOLING = {"window_dimensions": "size", "window_strides": "stride"}
_CHANNEL = Plain("channel_handle", a.channel(1), "channel_id")
_GROUPED = _CHANNEL, Plain("replica_groups", GROUPS)
_GLOBAL_IDS = Plain("use_global_device_ids", a.FLAG)
_TO_HOST = Plain("is_host_transfer", BOOL)
_PEERS = Plain(
    "source_target_pairs", a.AttributeCodec(a.PAIRS.read, lambda pairs: a.PAIRS.write(pairs) if pairs else None)
)
_ONE_DIMENSION = a.AttributeCodec(lambda attribute: (attribute.value,), lambda dimensions: I64.write(dimensions[0]))

_DOT_NUMBERS = a.DimensionNumbers(
    "dot_dimension_numbers",
    "DotDimensionNumbers",
    {
        "lhs_batching_dimensions": "lhs_batch_dims",
        "rhs_batching_dimensions": "rhs_batch_dims",
        "lhs_contracting_dimensions": "lhs_contracting_dims",
        "rhs_contracting_dimensions": "rhs_contracting_dims",
    },
)
_CONVOLUTION_NUMBERS = a.DimensionNumbers(
    "dimension_numbers",
    "ConvDimensionNumbers",
    {f"{field}_dimension{'s' * field.endswith('spatial')}": field for field in ops.ConvolutionDimensions._fields},
)
_GATHER_NUMBERS = a.DimensionNumbers(
    "dimension_numbers",
    "GatherDimensionNumbers",
    _same("offset_dims", "collapsed_slice_dims", "start_index_map", "index_vector_dim")
    | _same("operand_batching_dims", "start_indices_batching_dims"),
)
_SCATTER_NUMBERS = a.DimensionNumbers(
    "scatter_dimension_numbers",
    "ScatterDimensionNumbers",
    _same("update_window_dims", "inserted_window_dims", "index_vector_dim")
    | _same("input_batching_dims", "scatter_indices_batching_dims")
    | {"scattered_dims_to_operand_dims": "scatter_dims_to_operand_dims"},
)
_CONVOLUTION_WINDOW = a.Windows(
    {
        "window_strides": "stride",
        "lhs_dilation": "base_dilation",
        "rhs_dilation": "window_dilation",
        "window_reversal": "reversed",
    }
)

_IRREGULAR = (
    *(_row(op, f"chlo.{op.name}", ACCURACY) for op in (ops.Erf, ops.Asin, ops.Acos, ops.Sinh, ops.Cosh)),
    *(_row(op, f"chlo.{op.name}", ACCURACY) for op in (ops.Asinh, ops.Acosh, ops.Atanh)),
    _row(ops.Mulhi, "chlo.mulhi"),
    _row(ops.AddDependency, "mhlo.add_dependency"),
    _row(ops.AllGather, "all_gather", *_GROUPED, _GLOBAL_IDS, Plain("all_gather_dim", I64, "dimension")),
    _row(ops.AllReduce, "all_reduce", *_GROUPED, _GLOBAL_IDS, regions=_APPLIED),
    _row(ops.AllToAll, "all_to_all", *_GROUPED, Plain("split_dimension", _ONE_DIMENSION, "dimensions")),
    _row(ops.BatchNormGrad, "batch_norm_grad", *_BATCH_NORM),
    _row(ops.BatchNormInference, "batch_norm_inference", *_BATCH_NORM),
    _row(ops.BatchNormTraining, "batch_norm_training", *_BATCH_NORM),
    _row(ops.Broadcast, "broadcast_in_dim", Plain("broadcast_dimensions", LIST, "dimensions")),
    _row(ops.Cholesky, "cholesky", Plain("lower", BOOL)),
    _row(ops.CollectiveBroadcast, "collective_broadcast", *_GROUPED),
    _row(ops.CollectivePermute, "collective_permute", _CHANNEL, Plain("source_target_pairs", a.PAIRS)),
    _row(
        ops.Compare,
        "compare",
        Plain("comparison_direction", enumeration(ops.Direction, stablehlo.ComparisonDirectionAttr), "direction"),
        Plain("compare_type", a.TOTAL_ORDER, "total_order"),
    ),
    _row(ops.Concatenate, "concatenate", _DIMENSION),
    _row(ops.Conditional, "case"),
    _row(
        ops.Convolution,
        "convolution",
        _CONVOLUTION_NUMBERS,
        _CONVOLUTION_WINDOW,
        Plain("feature_group_count", I64),
        Plain("batch_group_count", I64),
        PRECISION,
    ),
    _row(ops.Copy, "mhlo.copy"),
    _row(ops.Dot, "dot_general", _DOT_NUMBERS, PRECISION, ALGORITHM),
    _row(ops.DynamicSlice, "dynamic_slice", Plain("slice_sizes", LIST, "dynamic_slice_sizes")),
    _row(ops.Fft, "fft", Plain("fft_type", enumeration(ops.FftType, stablehlo.FftTypeAttr)), Plain("fft_length", LIST)),
    _row(ops.Fusion, "mhlo.fusion"),
    _row(ops.Gather, "gather", _GATHER_NUMBERS, Plain("slice_sizes", LIST), _SORTED),
    _row(ops.GetDimensionSize, "get_dimension_size", _DIMENSION),
    _row(ops.GetTupleElement, "get_tuple_element", Plain("index", I32)),
    _row(ops.Infeed, "infeed", Plain("infeed_config", TEXT)),
    _row(ops.Iota, "iota", Plain("iota_dimension", I64)),
    _row(ops.Map, "map", _DIMENSIONS, regions=_APPLIED),
    _row(ops.OptimizationBarrier, "optimization_barrier"),
    _row(ops.Outfeed, "outfeed", Plain("outfeed_config", TEXT)),
    _row(ops.Pad, "pad", a.Paddings()),
    _row(ops.Recv, "recv", Plain("channel_handle", a.channel(3), "channel_id"), _TO_HOST, _PEERS),
    _row(ops.Reduce, "reduce", _DIMENSIONS, regions=_APPLIED),
    _row(ops.ReducePrecision, "reduce_precision", Plain("exponent_bits", I32), Plain("mantissa_bits", I32)),
    _row(
        ops.ReduceScatter,
        "reduce_scatter",
        *_GROUPED,
        _GLOBAL_IDS,
        Plain("scatter_dimension", I64, "dimension"),
        regions=_APPLIED,
    ),
    _row(
        ops.ReduceWindow,
        "reduce_window",
        a.Windows(_POOLING | {"base_dilations": "base_dilation", "window_dilations": "window_dilation"}),
        regions=_APPLIED,
    ),
    _row(ops.Reverse, "reverse", _DIMENSIONS),
    _row(
        ops.Rng,
        "rng",
        Plain("rng_distribution", enumeration(ops.Distribution, stablehlo.RngDistributionAttr), "distribution"),
    ),
    _row(
        ops.RngBitGenerator,
        "rng_bit_generator",
        Plain("rng_algorithm", enumeration(ops.Algorithm, stablehlo.RngAlgorithmAttr), "algorithm"),
    ),
    _row(ops.RngGetAndUpdateState, "mhlo.xla.rng_get_and_update_state", Plain("delta", I64)),
    _row(ops.Scatter, "scatter", _SCATTER_NUMBERS, _SORTED, Plain("unique_indices", BOOL), regions=_APPLIED),
    _row(ops.SelectAndScatter, "select_and_scatter", a.Windows(_POOLING), regions=("select", "scatter")),
    _row(ops.Send, "send", Plain("channel_handle", a.channel(2), "channel_id"), _TO_HOST, _PEERS),
    _row(ops.SetDimensionSize, "set_dimension_size", _DIMENSION),
    _row(
        ops.Slice,
        "slice",
        Plain("start_indices", LIST, "starts"),
        Plain("limit_indices", LIST, "limits"),
        Plain("strides", LIST),
    ),
    _row(ops.Sort, "sort", _DIMENSION, Plain("is_stable", BOOL), regions=_APPLIED),
    _row(ops.TopK, "chlo.top_k", Plain("k", I64), Plain("largest", a.AttributeCodec(BOOL.read, lambda _: None))),
    _row(ops.Trace, "mhlo.trace", Plain("tag", TEXT)),
    _row(ops.Transpose, "transpose", Plain("permutation", LIST, "dimensions")),
    _row(
        ops.TriangularSolve,
        "triangular_solve",
        *(Plain(flag, BOOL) for flag in ("left_side", "lower", "unit_diagonal")),
        Plain("transpose_a", enumeration(ops.Transposition, stablehlo.TransposeAttr)),
    ),
)

_WITHOUT_COUNTERPART = (
    ops.Parameter,
    ops.Call,
    ops.Bitcast,
    ops.SendDone,
    ops.RecvDone,
    ops.Dft,
    ops.DotNibbles,
    ops.Fma,
    ops.Hadamard,
    ops.Label,
    ops.RunningFold,
    *ops.BEGINNINGS.values(),
    ops.EndCollective,
)

ROWS = {
    op: _row(op, name.replace("-", "_"), *[ACCURACY] * issubclass(op, ops.Transcendental))
    for name, op in OPS.items()
    if op not in _WITHOUT_COUNTERPART
}
"""By op. One that is not listed above has the same name in StableHLO, and no attribute but a function's accuracy."""
ROWS |= {row.op: row for row in _IRREGULAR}


def stem_of(name: str) -> str:
    """An op's name without its dialect, if that is one of the three, which agree on what their names mean."""
    dialect, _, stem = name.partition(".")
    return stem if dialect in DIALECTS else name


ROWS_BY_STEM = {stem_of(row.name): row for row in ROWS.values()} | {"topk": ROWS[ops.TopK]}
