"""The real compiler, ahead of time, with no GPU."""

import re
import shutil
import subprocess
import sys

import pytest
import torch

from benchmarks import conformance
from examples.fused_bias_gelu import KERNEL
from gemmtune.tuner.devices import find_device
from gemmtune.tuner.gpu.builders import KernelPool
from gemmtune.tuner.gpu.compiling.compiler import binary_of, compile_for
from gemmtune.tuner.gpu.compiling.footprint import judge_build
from gemmtune.tuner.gpu.compiling.launches import planned_call
from gemmtune.tuner.gpu.compiling.loader import installed_triton
from gemmtune.tuner.gpu.launching.tensors import bind
from gemmtune.tuner.kernels.portable.device.plan import GEMM
from gemmtune.tuner.kernels.portable.rules import NativeSpace
from gemmtune.tuner.kernels.portable.rules.shared_memory import shared_need
from gemmtune.tuner.kernels.portable.rules.target import LayerTarget
from gemmtune.tuner.ops.torch_types import TORCH_TYPES
from gemmtune.tuner.values import Config, Problem, Status
from gemmtune.tuner.values.launch import Step
from tests.gpu.cases import LAYOUTS, VARIANTS, cases, layer, layer_cases

pytestmark = pytest.mark.compiler


def call(device, problem, config, kernel=GEMM):
    return planned_call(Step(kernel, config, kernel.plan(device, problem, config)), device)


def compiled_for(device, problem, config):
    return compile_for(call(device, problem, config), device)


def assembly(name, problem, config):
    return compiled_for(find_device(name), problem, config).asm


@pytest.mark.parametrize("name", ["a100", "h100", "mi300x", "mi350", "gfx1250"])
def test_every_variant_compiles_and_fits(name):
    device = find_device(name)
    every = list(cases(device))
    # One case of each variant, going round the layouts and types, and then the smallest sizes.
    each, step = (2 * len(LAYOUTS), 1) if device.has_tma else (len(LAYOUTS), 3)
    chosen = [every[index * each + step * index % each] for index in range(len(VARIANTS))]
    chosen += every[each * len(VARIANTS) :][:2]
    with KernelPool(["gemm"], jobs=1) as pool:
        builds = {case: pool.submitter("gemm")(device, *case) for case in chosen}
        failed = {
            case: b.result().detail
            for case, b in builds.items()
            if b.result().status is not Status.OK
        }
    assert len(builds) > 12
    assert failed == {}


@pytest.mark.parametrize(("name", "first"), [("h100", 0), ("mi300x", 7)])
def test_scaled_and_fused_variants_compile_within_the_rules_bounds(name, first):
    device = find_device(name)
    for problem, config in list(layer_cases(device))[first::19]:
        needed = compiled_for(device, problem, config).metadata.shared
        least = shared_need(LayerTarget(device, problem, installed_triton()), config).least
        assert least <= needed <= device.shared_bytes_per_block, (problem, config)


def test_a_gated_block_scaled_layer_keeps_the_fast_main_loop():
    problem = layer((4096, 4096, 4096), "f8e4m3", "block", "silu", gated=True, residual=True)
    device, config = find_device("h100"), persistent(128, 128, 128, 8, 4)
    compiled = compiled_for(device, problem, config)
    ttgir, sass = compiled.asm["ttgir"], compiled.asm["sass"]
    # The scales are copied ahead, so only the residual is loaded into registers.
    assert "async_copy_global_to_local" in ttgir
    assert set(re.findall(r"\bLDG\.[\w.]+", sass)) == {"LDG.E.128"}
    # Both halves of the gate go through one wgmma, straight from shared memory.
    assert "wgmma.mma_async.sync.aligned.m64n128k32" in compiled.asm["ptx"]
    assert "#ttg.dot_op" not in ttgir
    assert not judge_build(compiled, device).spills
    said = shared_need(LayerTarget(device, problem, installed_triton()), config).likely
    assert 0.95 * said < compiled.metadata.shared <= said


@pytest.mark.parametrize(
    ("dtype", "scales"),
    [("bf16", "none"), ("tf32", "none"), ("f8e4m3", "channel"), ("i8", "block")],
)
@pytest.mark.parametrize("tma", [False, True])
def test_a_gate_is_illegal_exactly_where_wgmmas_in_flight_read_registers(dtype, scales, tma):
    problem = layer((512, 4096, 4096), dtype, scales, "silu", gated=True)
    config = Config(64, 64, 64, 4, 3, is_tma_allowed=tma, swap_ab=True)
    ttgir = assembly("h100", problem, config)["ttgir"]
    reads_registers = re.search(r"warp_group_dot .*: tensor<[^>]*dot_op", ttgir)
    has_race = reads_registers and re.search(r"pendings = [1-9]", ttgir)
    space = NativeSpace(find_device("h100"), problem, installed_triton())
    assert bool(space.illegalities(config)) == bool(has_race)
    assert not any(map(space.illegalities, space.configs()))


@pytest.mark.parametrize("block_k", [128, 256])
def test_a_swapped_gate_still_promotes_its_fp8_sums(block_k):
    problem = layer((16, 4096, 4096), "f8e4m3", "channel", "silu", gated=True)
    config = Config(16, 64, block_k, 4, 4, is_tma_allowed=True, swap_ab=True)
    ttgir = assembly("h100", problem, config)["ttgir"]
    assert set(re.findall(r"maxNumImpreciseAcc = (\d+)", ttgir)) == {"128"}


@pytest.mark.parametrize("scales", ["tensor", "block"])
def test_nothing_is_read_before_the_wait_for_earlier_kernels(scales):
    problem = layer((4096, 4096, 4096), "f8e4m3", scales, bias=True)
    before, wait, after = assembly("h100", problem, persistent(64, 64, 128, 4, 3))[
        "sass"
    ].partition("ACQBULK")
    loads = re.compile(r"\b(?:LDG|LDGSTS|UTMALDG)\b")
    assert wait
    assert loads.search(after)
    assert not loads.search(before)


def test_the_rules_agree_with_the_compiler_on_a_seeded_sample():
    sample = list(conformance.sample(30, 1, installed_triton()))
    scores = conformance.score(list(conformance.check(sample, jobs=1)))
    for figure in ("lowering right", "offered, and works"):
        hits, total = scores[figure]
        assert hits == total > 15, figure
    hits, total = scores["called illegal, but works"]
    assert hits == 0 < total


def persistent(*sizes, **knobs):
    return Config(*sizes, is_tma_allowed=True, persistent=True, **knobs)


@pytest.mark.parametrize(
    ("name", "shape", "kind", "config"),
    [
        # Joining partial sums; narrow stores; a transposed copy of x; halves; a peeled step.
        ("h100", "796x7168x5440", "tf32 nt", persistent(128, 256, 32, 8, 2, split_k=2)),
        ("h100", "2817x22657x640", "bf16 nt", persistent(256, 128, 64, 8, 4)),
        ("h100", "40x17472x5440", "tf32 tt", persistent(64, 16, 128, 4, 6)),
        ("b200", "496x17472x5440", "f64 nn", persistent(64, 128, 16, 8, 8, split_epilogue=True)),
        ("b200", "800x17472x5440", "tf32 tn", persistent(64, 256, 32, 4, 3)),
    ],
)
def test_scratch_space_that_overfills_shared_memory_is_foreseen(name, shape, kind, config):
    dtype, layout = kind.split()
    device, problem = find_device(name), Problem.parse(shape, dtype=dtype, layout=layout)
    needed = compiled_for(device, problem, config).metadata.shared
    reasons = NativeSpace(device, problem, installed_triton()).rejections(config)
    assert shared_need(LayerTarget(device, problem, installed_triton()), config).least <= needed
    # All of them overfill it on Triton 3.6. Later releases need less for some.
    if needed > device.shared_bytes_per_block or installed_triton() < (3, 7):
        assert needed > device.shared_bytes_per_block
        assert "shared-memory" in {reason.rule for reason in reasons}


def test_a_lone_stage_shares_its_memory_with_a_persistent_kernels_store():
    device, problem = find_device("b200"), Problem.of(496, 17472, 640, dtype="tf32", layout="tt")
    config = persistent(256, 128, 32, 8, 1)
    needed = compiled_for(device, problem, config).metadata.shared
    assert shared_need(LayerTarget(device, problem, installed_triton()), config).least <= needed


@pytest.mark.parametrize("name", ["mi200", "mi300x", "mi350", "rx7900xtx", "rx9070xt"])
def test_stores_stay_16_bytes_wide_on_a_tall_tile(name):
    text = assembly(name, Problem.of(128, 64, 64, dtype="f16"), Config(64, 32, 32))["amdgcn"]
    assert set(re.findall(r"(?:buffer|global)_store_(\w+)", text)) in ({"dwordx4"}, {"b128"})


@pytest.mark.parametrize(
    "config", [Config(128, 256, 64, 8, 4), Config(128, 192, 64, 8, 4, split_k=2)]
)
def test_ptxas_does_not_make_each_wgmma_wait_for_the_last(config):
    sass = assembly("h100", Problem(4096, 4096, 4096), config._replace(is_tma_allowed=True))["sass"]
    assert sass.count("WARPGROUP.DEPBAR") <= sass.count("HGMMA") / 2 > 0


@pytest.mark.parametrize("config", [Config(), Config(is_tma_allowed=True, split_k=2)])
def test_one_binary_serves_every_m(config):
    device = find_device("h100")
    assert (
        len(
            {
                binary_of(call(device, Problem(m, 4096, 4096), config), device)
                for m in (1, 8, 17, 256)
            }
        )
        == 1
    )


@pytest.mark.parametrize("name", ["h100", "mi300x"])
@pytest.mark.parametrize("kernel", [GEMM, KERNEL], ids=lambda kernel: kernel.name)
@pytest.mark.parametrize("m", [1, 8, 256])
def test_stand_ins_need_the_same_binary_as_real_tensors(name, kernel, m):
    device, problem = find_device(name), Problem(m, 72, 128)
    config = Config(is_tma_allowed=True, split_k=2)
    launch = kernel.plan(device, problem, config)
    tensors = {
        spec.name: torch.empty(spec.shape, dtype=TORCH_TYPES[spec.dtype])
        for spec in launch.tensors()
    }
    planned = call(device, problem, config, kernel)
    real = planned._replace(args=tuple(bind(kernel, launch, tensors)))
    assert binary_of(planned, device) == binary_of(real, device)


def test_offsets_widen_only_where_32_bits_would_overflow():
    device = find_device("a100")
    assert not GEMM.plan(device, Problem(8192, 8192, 8192), Config()).arguments["META"].wide_offsets
    for problem in (
        Problem(40960, 128256, 64),
        Problem(16, 70000, 32768),
        Problem(4096, 4096, 64, 200),
        layer((16, 35000, 32768), activation="silu", gated=True),
    ):
        assert GEMM.plan(device, problem, Config()).arguments["META"].wide_offsets
    # The residual is loaded through pointers, even where TMA stores C.
    residual, tma = layer((40960, 128256, 64), residual=True), Config(is_tma_allowed=True)
    assert GEMM.plan(find_device("h100"), residual, tma).arguments["META"].wide_offsets


@pytest.mark.skipif(installed_triton() >= (3, 9), reason="this Triton accepts the option")
def test_an_option_that_ends_the_compilers_process_is_recorded():
    device, problem = find_device("mi300x"), Problem(64, 64, 64)
    with KernelPool(["gemm"], jobs=1) as pool:
        bad, good = (
            pool.submitter("gemm")(device, problem, Config(waves_per_eu=waves)) for waves in (-1, 1)
        )
        assert (bad.result().status, good.result().status) == (Status.COMPILE_ERROR, Status.OK)


@pytest.mark.skipif(installed_triton() >= (3, 7), reason="this Triton has no stub for a signature")
@pytest.mark.skipif(not shutil.which("gcc"), reason="needs a C compiler")
@pytest.mark.parametrize("will_launch", [False, True])
def test_a_pool_that_serves_a_gpu_builds_the_launchers_stub(will_launch, tmp_path, monkeypatch):
    # The stub only has to link against the driver's library, so an empty one will do.
    subprocess.run(["gcc", "-shared", "-xc", "/dev/null", "-o", tmp_path / "libcuda.so.1"])
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    with KernelPool(["gemm"], jobs=1, will_launch=will_launch) as pool:
        build = pool.submitter("gemm")(find_device("h100"), Problem(64, 64, 64), Config())
        assert build.result().status is Status.OK
    assert len(list(tmp_path.glob("cache/*/__triton_launcher*"))) == will_launch


def test_one_targets_features_do_not_leak_into_the_next_compile():
    problem, config = (
        Problem.of(64, 64, 128, dtype="f8e5m2"),
        Config(16, 32, 64, 2, 1, waves_per_eu=8),
    )
    with KernelPool(["gemm"], jobs=1) as pool:
        builds = [
            pool.submitter("gemm")(find_device(name), problem, config)
            for name in ("mi350", "mi300x", "gfx1250")
        ]
        assert [build.result().detail for build in builds] == [""] * 3


def test_a_compile_worker_does_not_wait_for_torch_to_be_imported():
    program = (
        "import sys\n"
        "from gemmtune.tuner.devices import find_device\n"
        "from gemmtune.tuner.gpu.builders import kernel_compiler\n"
        "from gemmtune.tuner.values import Config, Problem\n"
        "job = Problem.of(64, 64, 64), ('gemm', Config(16, 16, 32))\n"
        "for card in map(find_device, ('h100', 'mi300x')):\n"
        "    print(kernel_compiler(['gemm'], True).build(card, job).status, 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "ok False\nok False\n", done.stderr


def test_the_command_that_hands_out_compiles_does_not_import_torch(tmp_path):
    knobs = "block_m: 32 block_n: 32 block_k: 32 num_warps: 4 num_stages: 2 num_ctas: 1"
    (hints := tmp_path / "h100.txtpb").write_text(f"config {{ {knobs} }}")
    program = (
        "import atexit, sys; from gemmtune.tuner.cli.main import main\n"
        "atexit.register(lambda: print({'triton', 'torch'} & {*sys.modules})); main()"
    )
    command = [sys.executable, "-c", program, "lint", hints, "--compile"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("{'triton'}\n", "0 errors, 0 warnings\n")
