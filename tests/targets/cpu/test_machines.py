"""Every kind of kernel compiles for every instruction set, with that set's vectors."""

import itertools
import re
from dataclasses import replace

import pytest

from hilo.hlo import ops
from hilo.hlo.builder import Builder
from hilo.hlo.dims import symbol
from hilo.hlo.dtypes import DType
from hilo.hlo.module import Module
from hilo.hlo.shape import Shape
from hilo.targets.cpu import machine
from hilo.targets.cpu.code import jit
from hilo.targets.cpu.launch.launcher import launcher_text
from tests.support.cpu import listing
from tests.support.programs import attention, linear, softmax

MACHINES = {"avx2": machine.AVX2, "avx512": machine.AVX512, "neon": machine.NEON}
VECTOR_FMA = {"avx2": r"vfmadd\d+ps.*ymm", "avx512": r"vfmadd\d+ps.*zmm", "neon": r"fmla\s+v\d+\.4s"}
CONVOLUTION = """
    x = f32[1,16,20,20] parameter(0)
    w = f32[24,16,3,3] parameter(1)
    ROOT y = f32[1,24,10,10] convolution(x, w), window={size=3x3 stride=2x2 pad=1_1x1_1}, dim_labels=bf01_oi01->bf01
"""
PROGRAMS = {
    "softmax": softmax(("n", 100), 1),
    "dot": linear(37, 100, 70),
    "bf16 dot": linear(37, 100, 70, dtype="bf16"),
    "attention": attention(2, 40, 40, 32),
    "convolution": CONVOLUTION,
}
_WITH_DOT_PRODUCT = replace(machine.NEON, features="+neon,+dotprod")
MAC = replace(_WITH_DOT_PRODUCT, triple="arm64-apple-darwin23.0.0", cpu="apple-m1")
ARM_CORES = {
    "cortex-a72": replace(machine.NEON, cpu="cortex-a72"),
    **{cpu: replace(_WITH_DOT_PRODUCT, cpu=cpu) for cpu in ("neoverse-n1", "neoverse-v2", "apple-m1")},
}


def by_constant_weights(rows, dtype, total):
    return f"""x = {dtype}[{rows},1024] parameter(0)  w = {dtype}[128,1024] constant({_WEIGHTS})
        y = {total}[{rows},128] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}}"""


_WEIGHTS = str([[(i * k) % 7 for k in range(1024)] for i in range(128)]).replace("[", "{").replace("]", "}")
TILED = {
    "along the sum": linear(64, 256, 128),
    "f64": linear(64, 64, 96, dtype="f64"),
    "attention": PROGRAMS["attention"],
    "thin": by_constant_weights(3, "f32", "f32"),
    "bytes": by_constant_weights(48, "s8", "s32"),
    "thin bytes": by_constant_weights(3, "s8", "s32"),
}


@pytest.mark.parametrize("name", MACHINES)
@pytest.mark.parametrize("program", PROGRAMS)
def test_kernels_are_vector_code(name, program):
    assert re.search(VECTOR_FMA[name], listing(PROGRAMS[program], MACHINES[name], "asm"))


@pytest.mark.parametrize("name", MACHINES)
def test_a_tile_keeps_its_sums_in_registers(name):
    tile = re.search(r"^tile\d+:.*?\.Lfunc_end", listing(linear(64, 64, 96), MACHINES[name], "asm"), re.S | re.M)[0]
    loop = tile[re.search("vfmadd|fmla", tile).start() : max(tile.rfind("vfmadd"), tile.rfind("fmla"))]
    assert not re.search(r"\(%rsp\)|\[sp", loop)


@pytest.mark.parametrize("name", MACHINES)
@pytest.mark.parametrize(("features", "taps"), [(16, 3), (32, 3), (32, 2), (64, 2)])
def test_a_tile_that_reads_by_tables_keeps_its_sums_in_registers(name, features, taps):
    text = f"""x = f32[4,64,{59 + taps},{59 + taps}] parameter(0)  w = f32[{features},64,{taps},{taps}] parameter(1)
        y = f32[4,{features},60,60] convolution(x, w), window={{size={taps}x{taps}}}, dim_labels=bf01_oi01->bf01"""
    loops = loops_of_tiles(listing(text, MACHINES[name], "asm"))
    assert loops and not any(re.search(r"mm\d.*\(%rsp\)|\(%rsp\).*mm\d|q\d+, \[sp", loop) for loop in loops)


def loops_of_tiles(assembly):
    tiles = re.findall(r"^tile\d+:.*?\.Lfunc_end", assembly, re.S | re.M)
    blocks = [block for tile in tiles for block in re.split(r"^(?=\.LBB)", tile, flags=re.M)]
    return [found[0] for block in blocks if (found := re.match(r"(\.LBB\w+):.*\s\1$", block, re.S | re.M))]


@pytest.mark.parametrize(
    ("name", "program"),
    [
        pytest.param(name, program, marks=[pytest.mark.sweep] * (name not in ("cortex-a72", "neoverse-n1")))
        for name, program in itertools.product(ARM_CORES, TILED)
    ],
)
def test_no_tile_spills_on_arm(name, program):
    loops = loops_of_tiles(listing(TILED[program], ARM_CORES[name], "asm"))
    assert any(re.search("fmla|sdot|smull", loop) for loop in loops)
    assert sum(loop.count("[sp") for loop in loops) == 0


@pytest.mark.parametrize("program", ["softmax", "attention", "launcher"])
def test_code_for_macos_needs_only_its_c_library_and_python(program):
    text = launcher_text(MAC) if program == "launcher" else listing(PROGRAMS[program], MAC, "llvm")
    assert jit.object_code(text, MAC, inline=True).startswith(bytes.fromhex("cffaedfe 0c000001"))  # Mach-O, arm64.
    assembly = jit.assembly(text, MAC)
    outside = set(re.findall(r"\sbl?\s+_(\w+)", assembly)) - set(re.findall(r"^_(\w+):", assembly, re.M))
    assert {name for name in outside if not name.startswith("Py")} <= {"clock_gettime", "sched_yield", "usleep"}
    assert not re.search(r"\b[wx]18\b", assembly)  # The system's own register.


def test_the_launcher_on_arm_orders_its_accesses_and_reads_a_clock_that_users_may():
    assembly = jit.assembly(launcher_text(machine.NEON), machine.NEON)
    bodies = dict(re.findall(r"^(\w+):(.*?)\.Lfunc_end", assembly, re.S | re.M))
    expected = {
        "share": {"stlr", "ldar"},
        "help": {"ldar"},
        "work": {"ldaxr", "stlxr"},
        "hilo_pool_start": {"ldaxr"},
        "hilo_pool_end": {"ldar", "stlr"},
        "hilo_pool_thread": {"stlxr"},
        "clock": {"CNTVCT_EL0"},
    }
    assert {name: words & set(bodies[name].split()) for name, words in expected.items()} == expected


@pytest.mark.parametrize("name", MACHINES)
def test_the_launcher_compiles(name):
    assert "hilo_run:" in jit.assembly(launcher_text(MACHINES[name]), MACHINES[name])


def test_a_size_first_seen_small_still_gets_a_tiled_product():
    b = Builder()
    x, w = (b.parameter(Shape(DType.F32, dims)) for dims in ((symbol("n", hint=2), 256), (256, 256)))
    module = Module("m", b.build("main", b.emit(ops.Dot(DType.F32, (1,), (1,)), x, w)))
    assert "@tile" in listing(str(module), machine.host(), "llvm")
