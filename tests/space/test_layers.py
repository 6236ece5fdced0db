"""The portable family on scaled and fused products. All timings here are made up."""

import dataclasses
import random

import pytest

from benchmarks import conformance
from gemmtune.tuner.devices import find_device
from gemmtune.tuner.errors import UnsupportedProblemError
from gemmtune.tuner.kernels import Case, SpaceOptions, family_of
from gemmtune.tuner.kernels.portable.cost.features import knows_layers
from gemmtune.tuner.kernels.portable.cost.predictor import rank
from gemmtune.tuner.kernels.portable.cost.training import examples_from, train
from gemmtune.tuner.kernels.portable.device.plan import GEMM
from gemmtune.tuner.kernels.portable.rules import NativeSpace
from gemmtune.tuner.results.evidence import InMemory
from gemmtune.tuner.selection.advisor import Advisor, Question
from gemmtune.tuner.space import Rules
from gemmtune.tuner.values import DEFAULT_TRITON, Config, Problem, Stage, Status
from tests.gpu.cases import layer
from tests.support import made_up_measurement

FAMILY, H100 = family_of("gemm"), find_device("h100")
LARGE = (4096, 4096, 4096)
SWIGLU = {"activation": "silu", "gated": True}


def on_h100(problem):
    return Case(H100, problem, DEFAULT_TRITON)


def record(problem, config, time_us=500.0, **fields):
    return dataclasses.replace(
        made_up_measurement(time_us=time_us, config=config, **fields), problem=problem
    )


def test_what_is_offered_is_explained_as_fine_and_covers_the_output():
    draw = random.Random(0)
    for device, problem, _ in conformance.sample(30, 0, DEFAULT_TRITON, layers=True):
        case = Case(device, problem, DEFAULT_TRITON)
        for config in draw.choices(FAMILY.space(case, SpaceOptions()), k=5):
            assert FAMILY.explain(case, config, SpaceOptions()).reasons == (), (problem, config)
            given = GEMM.plan(device, problem, config).arguments
            tiles = given["m_tiles"] * given["n_tiles"]
            assert tiles == given["whole_tiles"] + given["split_tiles"], (problem, config)


@pytest.mark.parametrize(
    ("problem", "config", "rule"),
    [
        (layer(LARGE, "f8e4m3", "block"), Config(64, 64, 256), "scale-block"),
        (layer(LARGE, **SWIGLU), Config(64, 65, 64), "gate"),
        (
            layer(LARGE, **SWIGLU),
            Config(256, 128, 64, 8, is_tma_allowed=True, swap_ab=True),
            "gate",
        ),
        (layer(LARGE, **SWIGLU), Config(64, 2, 64, split_epilogue=True), "split-epilogue"),
    ],
)
def test_a_config_that_suits_the_plain_product_can_be_illegal(problem, config, rule):
    assert [reason.rule for reason in FAMILY.objections(on_h100(problem), config)] == [rule]
    assert FAMILY.objections(on_h100(NativeSpace(H100, problem).problem), config) == []


def test_a_residual_prunes_a_tile_that_has_no_registers_for_it():
    config = Config(128, 256, 64, 8, 3, is_tma_allowed=True, persistent=True)
    assert config in FAMILY.space(on_h100(Problem(*LARGE)), SpaceOptions())
    said = FAMILY.explain(on_h100(layer(LARGE, residual=True)), config, SpaceOptions())
    assert "registers" in {reason.rule for reason in said.reasons}


def test_what_the_kernel_cannot_do_is_refused_by_name():
    with pytest.raises(UnsupportedProblemError, match="multiple of 32 along K, not 48"):
        FAMILY.space(on_h100(layer(LARGE, "i8", (128, 48))), SpaceOptions())
    with pytest.raises(UnsupportedProblemError, match="XLA's rules are for plain GEMMs"):
        FAMILY.candidates(on_h100(layer(LARGE, bias=True)), SpaceOptions(Rules.XLA))


def test_a_hint_is_fitted_to_the_scale_block():
    space = FAMILY.candidates(on_h100(layer(LARGE, "f8e4m3", "block")), SpaceOptions()).hint_space
    fitted = space.clamp(Config(64, 128, 256, 4, 3, is_tma_allowed=True))
    assert (fitted.block_k, list(space.rejections(fitted))) == (128, [])


def test_a_gate_is_estimated_as_twice_the_work_and_a_residual_as_more():
    def estimate(**epilogue):
        space = NativeSpace(find_device("a100"), layer(LARGE, **epilogue))
        return rank(space, [Config(128, 128, 64, 8, 3)]).estimates_us[0]

    assert 1.9 < estimate(**SWIGLU) / estimate() < 2.2
    assert 1 < estimate(residual=True) / estimate() < 1.1


def ask(records, problem, device=H100):
    return Advisor(InMemory(records)).recommend(Question(device, problem, kernel="gemm"))


def test_only_a_nearby_win_at_the_same_operation_is_preferred_to_the_vendor():
    unshipped = {"activation": "relu", "gated": True}
    asked, near = (layer((m, 4096, 4096), **unshipped) for m in (16, 12))
    config = ask([], near).config
    assert ask([], asked).prefer_vendor  # though the shipped plain products of this size win
    won = ask([record(near, config, 30.0, baseline_us=40.0)], asked)
    assert (won.source, won.config, won.prefer_vendor) == ("nearest", config, False)
    assert ask([record(near, config, 30.0, baseline_us=30.5)], asked).prefer_vendor
    other = record(layer((12, 4096, 4096), bias=True), config, 30.0, baseline_us=40.0)
    assert ask([other], asked).prefer_vendor


def test_block_scales_are_ours_where_the_vendor_has_no_kernel():
    assert ask([], layer(LARGE, "f8e4m3", "block")).prefer_vendor
    assert not ask([], layer(LARGE, "f8e4m3fnuz", "block"), find_device("mi300x")).prefer_vendor


def test_a_wrong_result_bars_its_binary_for_that_operation_alone():
    gated, biased = layer(LARGE, **SWIGLU), layer(LARGE, bias=True)
    for problem in (gated, biased):
        config = ask([], problem).config
        failed = layer((512, 512, 512), **SWIGLU)
        wrong = record(failed, config, None, status=Status.WRONG_RESULT)
        assert (ask([wrong], problem).config == config) is (problem is biased)


def test_training_learns_what_an_epilogue_costs():
    pytest.importorskip("sklearn")
    device, records = find_device("a100"), []
    for m in (256, 512, 1024):
        for residual, slowdown in ((False, 1), (True, 2)):
            problem = layer((m, 2048, 2048), residual=residual)
            ranking = rank(NativeSpace(device, problem))
            records += [
                record(problem, config, slowdown * time, device="a100", stage=Stage.TIMED)
                for config, time in list(ranking.by_config().items())[:12]
            ]
    model = train(device, list(examples_from(device, records)), networks=1)
    assert (model.problem_count, knows_layers(model)) == (6, True)
    spaces = (NativeSpace(device, layer((768, 2048, 2048), residual=r)) for r in (False, True))
    plain, fused = (rank(space, rank(space).configs[:1], model).estimates_us[0] for space in spaces)
    assert 1.3 < fused / plain < 2.6
