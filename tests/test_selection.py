import dataclasses

import pytest
from hypothesis import given

import gemmtune
from gemmtune.tuner.devices import find_device
from gemmtune.tuner.kernels.portable.cost.predictor import rank
from gemmtune.tuner.kernels.portable.cost.vendor import ratios_of, shipped_ratios
from gemmtune.tuner.kernels.portable.rules import NativeSpace
from gemmtune.tuner.results import shipped_measurements, winners
from gemmtune.tuner.results.evidence import InMemory
from gemmtune.tuner.selection import Advisor, Question
from gemmtune.tuner.values import DEFAULT_TRITON, Config, Problem, Status, Toolchain, TritonVersion
from tests.space.test_native import spaces
from tests.support import made_up_measurement

LARGE = Config(128, 128, 64, 4, 2)


def ask(measurements, shape="384x2048x2048", device="h100", triton=None, **fields):
    version = triton and TritonVersion.parse(triton)
    advisor = Advisor(InMemory(measurements), with_shipped=False)
    return advisor.recommend(Question(find_device(device), Problem.parse(shape), version, **fields))


def test_a_fresh_install_answers_from_the_shipped_measurements():
    answer = gemmtune.best_config("h100", 256, 4096, 4096)
    assert (answer.source, answer.stale) == ("measured", False)
    assert answer.time_us > 0
    assert answer.baseline_us > 0


@given(spaces())
def test_an_untuned_problem_gets_a_legal_config_marked_as_unmeasured(space):
    answer = Advisor(with_shipped=False).recommend(
        Question(space.device, space.problem, space.scope.triton)
    )
    assert (answer.source, answer.time_us, answer.baseline_us) == ("predicted", None, None)
    assert space.illegalities(answer.config) == []
    assert ("not validated" in answer.basis) == (space.device.name not in ("h100", "h200"))


@given(spaces().filter(lambda space: not space.scope.is_nvidia and not space.scope.plain))
def test_a_prediction_on_amd_is_as_good_as_the_first_of_the_whole_space(space):
    """A prediction ranks only part of the space, so it may miss the first by a near tie."""
    question = Question(space.device, space.problem, space.scope.triton)
    predicted, ranking = Advisor(with_shipped=False).recommend(question).config, rank(space)
    assert ranking.by_config()[predicted] <= 1.005 * ranking.estimates_us[0]


def test_a_prediction_finds_a_tile_that_leads_only_in_another_order():
    device, problem = find_device("8060s"), Problem.of(289, 4816, 4848, dtype="i8", layout="nn")
    predicted = Advisor(with_shipped=False).recommend(Question(device, problem)).config
    assert predicted == rank(NativeSpace(device, problem)).configs[0]
    assert predicted.group_m == 16


def test_nearest_names_its_problem_and_has_a_limit():
    measured = [made_up_measurement("2048x4096x4096", 150.0, device="mi300x", config=LARGE)]
    near = ask(measured, "2040x4096x4096", "mi300x")
    assert (near.source, near.config, near.nearest, near.time_us) == (
        "nearest",
        LARGE,
        measured[0].problem,
        None,
    )
    far = ask(measured, "1x4096x4096", "mi300x")
    assert far.source == "predicted"
    assert far.config != LARGE


def test_a_neighbours_tma_config_is_not_lent_to_rows_that_tma_cannot_load():
    measured = [
        made_up_measurement("256x4096x4096", config=Config(64, 128, 64, 4, 8, is_tma_allowed=True))
    ]
    assert ask(measured, "250x4096x4096").source == "nearest"
    assert ask(measured, "256x4096x4097").source == "predicted"


def test_a_neighbours_winner_is_not_lent_where_narrower_stores_overfill_shared_memory():
    config = Config(256, 128, 64, 8, 4, is_tma_allowed=True, persistent=True)
    measured = [made_up_measurement("4096x8188x640", 90.0, device="h200", config=config)]
    assert ask(measured, "4096x8180x640", "h200").source == "nearest"
    assert ask(measured, "4096x8191x640", "h200").source == "predicted"


def test_results_are_stale_under_another_compiler_or_kernel():
    old, new = (
        made_up_measurement(time_us=minor, triton=TritonVersion(3, minor)) for minor in (9, 10)
    )
    assert [ask([old], triton=version).stale for version in (None, "3.9", "3.9.0", "3.6.0")] == [
        False,
        False,
        False,
        True,
    ]
    assert ask([old, new]).time_us == 10
    assert ask([old, new], triton="3.9").time_us == 9
    assert ask(
        [dataclasses.replace(old, toolchain=Toolchain("gemm", "other", DEFAULT_TRITON))]
    ).stale


def test_a_measured_config_is_withheld_where_the_asked_compiler_cannot_fit_it():
    measured = [made_up_measurement(device="mi350", config=Config(256, 256, 128, 8, 2))]
    assert ask(measured, device="mi350").source == "measured"
    assert ask(measured, device="mi350", triton="3.9").source == "predicted"


@pytest.mark.parametrize("status", [Status.WRONG_RESULT, Status.CRASHED])
def test_a_config_that_failed_on_any_problem_is_never_served(status):
    field = [
        made_up_measurement(time_us=10.0 + s, config=Config(num_stages=s)) for s in range(1, 6)
    ]
    failures = [
        made_up_measurement("8x8x8", config=each.config, status=status) for each in field[:4]
    ]
    assert ask(field + failures).config == field[4].config
    favourite = ask([]).config
    failure = made_up_measurement("8x8x8", config=favourite, status=status)
    assert ask([failure]).config.binary_family != favourite.binary_family
    assert ask([failure], triton="3.6.1").config == favourite


def test_the_answer_shows_when_the_vendor_library_is_faster():
    assert ask([made_up_measurement(time_us=10.0, baseline_us=9.0)]).vendor_is_faster
    assert not ask([made_up_measurement(time_us=10.0, baseline_us=11.0)]).vendor_is_faster


@pytest.mark.parametrize(("vendor_us", "expected"), [(9.9, True), (10.1, False), (None, False)])
def test_a_measured_problem_prefers_whichever_was_faster(vendor_us, expected):
    answer = ask([made_up_measurement(time_us=10.0, baseline_us=vendor_us)])
    assert (answer.source, answer.to_json()["prefer_vendor"]) == ("measured", expected)


@pytest.mark.parametrize(
    ("shape", "fields", "expected"),
    [
        ("12x4096x4096", {}, False),
        ("200x28672x4096", {}, True),
        ("900x7001x4096", {}, False),
        ("3000x4096x4096", {"dtype": "f8e4m3"}, True),
        ("1000x2048x2048", {"dtype": "f32"}, True),
        ("1000x2048x2048", {"dtype": "i8"}, False),
    ],
    ids=str,
)
def test_an_untuned_h100_steps_aside_where_similar_problems_lost(shape, fields, expected):
    answer = Advisor().recommend(Question(find_device("h100"), Problem.parse(shape, **fields)))
    assert (answer.time_us, answer.prefer_vendor) == (None, expected)


@pytest.mark.parametrize("device", ["h100", "mi300x"])
@pytest.mark.parametrize(("vendor_us", "expected"), [(140, True), (153, True), (180, False)])
def test_a_close_neighbour_must_have_won_by_a_margin(device, vendor_us, expected):
    near = made_up_measurement(
        "2048x4096x8192", 150.0, device=device, config=LARGE, baseline_us=vendor_us
    )
    assert ask([near], "2040x4096x8192", device).prefer_vendor is expected


def test_a_win_on_misaligned_rows_says_nothing_about_aligned_ones():
    odd = made_up_measurement(
        "2048x4097x4096", 150.0, device="mi300x", config=LARGE, baseline_us=600.0
    )
    assert not ask([odd], "2048x4099x4096", "mi300x").prefer_vendor
    assert ask([odd], "2048x4096x4096", "mi300x").prefer_vendor


@pytest.mark.parametrize(
    ("shape", "fields", "has_kernel"),
    [
        ("17x33x65", {"layout": "tn", "batch": 2}, True),
        ("17x32x64", {"out_dtype": "f32"}, True),
        ("17x32x64", {"out_dtype": "f16"}, False),
        ("1x32x64", {"dtype": "f8e4m3"}, True),
        ("1x40x64", {"dtype": "f8e4m3"}, False),
        ("1x32x72", {"dtype": "f8e4m3"}, False),
        ("1x32x64", {"dtype": "f8e4m3", "layout": "nn"}, False),
        ("1x32x64", {"dtype": "f8e4m3", "batch": 2}, False),
        ("1x32x64", {"dtype": "f8e5m2"}, False),
        ("17x40x72", {"dtype": "i8"}, True),
        ("16x40x72", {"dtype": "i8"}, False),
        ("17x40x72", {"dtype": "i8", "out_dtype": "f32"}, False),
    ],
    ids=str,
)
def test_an_unmeasured_card_prefers_the_vendor_if_that_has_a_kernel(shape, fields, has_kernel):
    answer = Advisor().recommend(Question(find_device("l40s"), Problem.parse(shape, **fields)))
    assert answer.prefer_vendor is has_kernel


def test_the_vendor_is_not_expected_to_do_another_kernels_work():
    assert not ask([], device="a100", kernel="theirs").prefer_vendor


def test_the_preference_survives_json():
    guessed = ask([], device="a100")
    lost = ask([made_up_measurement(time_us=10.0, baseline_us=9.0)])
    for answer in (guessed, lost):
        assert answer.to_json()["prefer_vendor"] is True
        assert gemmtune.Recommendation.from_json(answer.to_json()) == answer


def test_the_table_of_ratios_covers_the_shipped_measurements():
    for kind, ratios in ratios_of(winners(shipped_measurements())).items():
        assert ratios.keys() <= shipped_ratios("h100", kind).keys()


def test_another_kernel_is_offered_only_knobs_that_it_has():
    answer = ask([made_up_measurement("16x4096x4096")], "16x4096x4096", kernel="theirs")
    assert answer.config.is_plain
    assert "carried over" in answer.basis


def test_the_quick_look_up_of_a_winner_also_warns_of_an_emulated_type():
    """The service takes that way, and must answer as `best_config` does."""
    problem = Problem.parse("384x2048x2048", dtype="f8e4m3")
    record = dataclasses.replace(
        made_up_measurement(device="mi300x", config=LARGE), problem=problem
    )
    advisor = Advisor(InMemory([record]), with_shipped=False)
    question = Question(find_device("mi300x"), problem)
    answer = advisor.recommend(question)
    assert answer.source == "measured"
    assert "emulates" in answer.warnings[0]
    assert advisor.measured(question) == answer
