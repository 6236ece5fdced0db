"""An H200 answers from the H100's measurements and model, until it has its own."""

import dataclasses

import pytest

import gemmtune
from gemmtune.tuner.devices import find_device
from gemmtune.tuner.results.evidence import InMemory
from gemmtune.tuner.selection import Advisor, Question
from gemmtune.tuner.values import Config, Problem, Recommendation, Status, Toolchain
from tests.support import made_up_measurement
from tests.test_selection import ask

SHAPE = "2048x4096x4096"
THEIRS = Config(128, 256, 64, 8, 3, is_tma_allowed=True)
OURS = THEIRS._replace(num_stages=4)
LENT = made_up_measurement(SHAPE, 100.0, config=THEIRS)


def test_a_borrowed_winner_is_marked_and_carries_no_time():
    answer = ask([LENT], SHAPE, "h200")
    assert (answer.config, answer.source, answer.borrowed_from) == (THEIRS, "nearest", "h100")
    assert (answer.time_us, answer.baseline_us) == (None, None)
    assert answer.basis.startswith("borrowed: measured on h100")
    assert Recommendation.from_json(answer.to_json()) == answer
    assert ask([LENT], "2040x4096x4096", "h100").borrowed_from is None


@pytest.mark.parametrize(("dtype", "is_borrowed"), [("bf16", False), ("tf32", True)])
def test_a_lead_over_the_vendor_is_borrowed_only_for_types_where_it_holds(dtype, is_borrowed):
    config = THEIRS._replace(block_k=32)
    asked, *others = (Problem.of(2040 + 16 * step, 4096, 4096, dtype=dtype) for step in range(9))
    fields = {"config": config, "baseline_us": 200.0}
    far_ahead = [dataclasses.replace(LENT, problem=other, **fields) for other in others]
    advisor = Advisor(InMemory(far_ahead))
    for card, wanted in (("h100", False), ("h200", not is_borrowed)):
        question = Question(find_device(card), asked, LENT.toolchain.triton, "gemm")
        assert advisor.recommend(question).prefer_vendor is wanted


def test_a_cards_records_under_another_of_its_names_are_its_own():
    shapes = (f"{2048 + 16 * step}x4096x4096" for step in range(8))
    fields = {"config": THEIRS, "baseline_us": 200.0, "device": "h100_sxm"}
    records = [made_up_measurement(shape, 100.0, **fields) for shape in shapes]
    answer = ask(records, "2040x4096x4096", "h100")
    assert (answer.source, answer.borrowed_from, answer.prefer_vendor) == ("nearest", None, False)
    assert ask(records, "2040x4096x4096", "h200").borrowed_from == "h100"


def test_the_shipped_winners_of_every_kernel_and_the_model_are_lent():
    theirs, ours = (
        gemmtune.best_config(card, 1024, 5120, 3200, dtype="f8e4m3", kernel="auto")
        for card in ("h100", "h200")
    )
    assert (ours.kernel, ours.config) == (theirs.kernel, theirs.config)
    assert (ours.kernel, ours.borrowed_from) == ("hopper", "h100")
    assert "borrowed cost model" in ask([], SHAPE, "h200").basis


def test_the_h200_ships_its_own_winners_for_common_16_bit_shapes():
    answer = gemmtune.best_config("h200", 16, 4096, 4096, kernel="auto")
    assert (answer.source, answer.borrowed_from, answer.prefer_vendor) == ("measured", None, False)


@pytest.mark.parametrize("shape", [SHAPE, "2040x4096x4096"])
def test_the_cards_own_measurement_comes_first(shape):
    own = made_up_measurement(shape, 120.0, config=OURS, device="h200")
    answer = ask([LENT, own], SHAPE, "h200")
    assert (answer.config, answer.borrowed_from) == (OURS, None)


def test_a_config_that_failed_on_the_card_is_not_borrowed():
    failed = made_up_measurement(config=THEIRS, device="h200", status=Status.WRONG_RESULT)
    assert ask([LENT, failed], SHAPE, "h200").config != THEIRS


def test_only_built_in_kernels_are_lent_and_only_to_the_listed_card():
    own = dataclasses.replace(LENT, toolchain=Toolchain("mine", "abc", LENT.toolchain.triton))
    assert ask([own], SHAPE, "h200", kernel="mine").source == "predicted"
    assert ask([LENT], SHAPE, "h200_nvl").source == "predicted"
    smaller = dataclasses.replace(find_device("h200"), core_count=60)
    lent = made_up_measurement("2048x256x32768", 100.0, config=THEIRS)
    answer = Advisor(InMemory([lent])).recommend(Question(smaller, lent.problem))
    assert (answer.source, answer.borrowed_from) == ("predicted", None)
