"""The numbers that steer the CPU's cost models and blockings. The defaults were measured on a Zen 4."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Tuning:
    # Cycles, for one vector register's worth of elements.

    multiplied_bytes: int = 64
    """How many bytes of sums a core updates in a cycle."""
    divide: int = 6
    root: int = 8
    """A square root, or its reciprocal."""
    transcendental: int = 16
    long_function: int = 40
    """A remainder, a power or an arc tangent."""
    lane_by_lane: int = 100
    """An op that has no vector code."""
    horizontal: int = 16
    """Combining a vector's lanes."""
    horizontal_together: int = 4
    """The same, for each of a register's worth of vectors whose totals make one vector."""
    in_order: int = 2
    """Copying elements that lie together."""
    shuffled: int = 3
    """An access whose lanes are a short stride apart."""
    transposed: int = 6
    """An access that is turned in square tiles."""
    gathered: int = 48
    """An access whose sixteen lanes lie anywhere."""
    listed: int = 20
    """The same, for a load with no mask whose lanes lie where data says."""
    from_far: int = 4
    """The further cycles to copy a vector that is in no near cache, although prefetched."""

    # Kernels and memory.

    launch: int = 300
    """The cycles to start one more kernel."""
    near_bytes: int = 24
    """The bytes in a cycle to or from an array that fills at most half of a core's own cache."""
    far_bytes: int = 8
    """The same for a larger array."""
    same_sets_bytes: int = 2048
    """Rows a multiple of this apart share sets of the first-level cache, which then has no room for more."""

    # A product's tile.

    unrolled_steps: int = 48
    """Its loop is unrolled to about this many multiplications."""
    loaded_ahead: int = 1
    """The registers that a thin tile, or one along the sum, leaves for the factor that it does not hold."""
    broadcast: float = 1.2
    """The cycles to load and broadcast an element of a row, which a narrow tile cannot hide."""
    tabled: float = 1.03
    """How much slower a tile is whose rows are found by tables; twice over if each term is on another cache line."""
    both_loaded: float = 1.15
    """How much its heavier loads slow a tile that runs along the sum."""
    across_lanes: float = 1.8
    """The cycles that such a tile takes to total the lanes of one result."""

    # A product's blocks.

    thin: int = 3
    """A product with no more rows or columns than this is bound by memory, and copies nothing."""
    least_streamed_bytes: int = 64 << 10
    """Its weights lie in panels if they are larger than this. They are likely to be one layer's of many, and so far."""
    streams: int = 4
    """It reads so many parts of a panel at once, which memory serves a third faster than one, even with prefetches."""
    few_nibble_rows: int = 16
    """With no more rows than this, 4-bit weights are multiplied as they are read, and not decoded into a panel."""
    few_queries: int = 8
    """Attention with no more than this for each key reads the keys where they lie."""
    few_rows: int = 384
    """With no more rows than this, fetching a panel from memory takes a noticeable part of the time spent on it."""
    panel_bytes: int = 256
    """The usual width of a panel."""
    wider_panels: int = 4
    """Rows that are copied or computed are made again for each panel, so theirs are this many times as wide."""
    row_block: int = 48
    """A multiple of every tile's height and of every vector's length, whose sums stay in the first-level cache."""
    streamed_depth: int = 128
    """Rows of a wide array share a few sets of the second-level cache, which hold about twice this many."""
    kept_bytes: int = 8 << 20
    """The most scratch that a thread gives to the copies that it keeps."""
    task_start: int = 2
    """What any task costs beyond its rows, in rows."""
    fresh_panel: int = 16
    """The same for a task that has to fetch or copy its panel again."""
    uneven: float = 0.3
    """Cores differ in speed from moment to moment, so one ends about this much of a task after the others."""


NEON_TUNING = Tuning(multiplied_bytes=32, loaded_ahead=8)
"""Not timed. It assumes two multipliers. Arm cannot multiply from memory, and LLVM loads several vectors early."""
