"""When a stored answer is used, checked again or tuned anew, and how far a verdict reaches."""

import dataclasses
import json

import pytest
import torch
import triton
from triton.runtime import Autotuner

from gemmtune.tuner.results import read_results, winners, write_results
from gemmtune.tuner.run import host
from gemmtune.tuner.selection.advisor import shipped_evidence
from gemmtune.tuner.selection.snapshots import pins_from
from gemmtune.tuner.store import Store
from gemmtune.tuner.values import Stage, Status, Tag

from . import bodies
from .test_trial import N, blocks, ramp, right, winner

pytestmark = pytest.mark.compiler


def doubled(program, configs, n=N, key=(), grid=blocks, extra=None, **options):
    kernel = program.start(bodies.double, configs, key, **options)
    kernel[grid](ramp(n), torch.empty(n), n, **(extra or {}))
    return winner(kernel)


def by_cost(program, *sizes):
    """The first is the fastest."""
    return [program.config(10 + 5 * at, BLOCK=size, FAULT="") for at, size in enumerate(sizes)]


def test_a_programs_kernel_does_not_wait_for_the_shipped_measurements(program):
    shipped_evidence.cache_clear()
    for outcome in ("tuned", "hits"):
        assert doubled(program, by_cost(program, 64, 128), flags={"out": None}) == 64
        assert (program.outcomes, program.said) == ({outcome: 1}, "")
    assert shipped_evidence.cache_info().currsize == 0


def rewrite(program, change):
    """Leaves the changed records as all that is known. Gives the flags for a run on them."""
    write_results(program.out, [change(record) for record in program.records()])
    return {"db": program.out.with_name("empty.db")}


def test_constexpr_arguments_and_types_are_in_the_key(program):
    configs = by_cost(program, 64, 128)
    for scale in (2, 3):
        doubled(program, configs, extra={"SCALE": scale})
        assert program.outcomes == {"tuned": 1}
    program.start(bodies.double, configs)[blocks](ramp().half(), torch.empty(N), N, SCALE=2)
    assert program.outcomes == {"tuned": 1}


def test_an_answer_is_for_one_source_triton_device_and_set_of_variables(program):
    doubled(program, configs := by_cost(program, 64, 128))
    records = program.records()
    toolchain = records[0].toolchain
    others = [
        {"toolchain": dataclasses.replace(toolchain, kernel_hash="0" * 12)},
        {"toolchain": dataclasses.replace(toolchain, triton=toolchain.triton._replace(patch=9))},
        {"toolchain": dataclasses.replace(toolchain, env=(("PTXAS_OPTIONS", "-O1"),))},
        {"device": "h100", "description": ""},
    ]
    changed = [dataclasses.replace(record, **fields) for fields in others for record in records]
    write_results(program.out, changed)
    doubled(program, configs, flags={"db": program.out.with_name("empty.db")})
    assert program.outcomes == {"tuned": 1}


def test_a_stored_answer_must_be_in_the_list_and_a_new_config_is_tried(program):
    assert doubled(program, by_cost(program, 64, 128)) == 64
    assert doubled(program, right(program, 32, cost=50) + right(program, 128, cost=15)) == 128
    longer = right(program, 256, cost=1) + by_cost(program, 64, 128)
    assert (doubled(program, longer), doubled(program, longer)) == (256, 256)
    assert len(program.launches) == 1


def test_other_arguments_are_compared_once_with_another_tile_and_not_timed(program):
    configs = by_cost(program, 32, 64, 128)
    doubled(program, configs)
    assert doubled(program, configs, n=120) == 32
    assert ({knobs["BLOCK"] for knobs in program.launches}, program.outcomes) == (
        {32, 128},
        {"hits": 1},
    )
    assert len(program.launches) < 8
    doubled(program, configs, n=120)
    assert len(program.launches) == 1


@pytest.mark.parametrize("flags", [{}, {"frozen": True}])
def test_an_answer_that_is_wrong_for_other_arguments_is_not_used_for_them(program, flags):
    configs = [program.config(size, BLOCK=size) for size in (32, 128, 256)]
    for width, options in ((20, {}), (100, flags), (100, flags)):
        x, sums = torch.rand(2, width), torch.empty(2)
        program.start(bodies.row_sums, configs, flags=options)[(2,)](x, sums, width)
        assert torch.allclose(sums, x.sum(1))


@pytest.mark.parametrize("grows", ["the tensors", "only the length"])
def test_a_far_larger_call_is_tuned_anew_and_both_answers_stay(program, grows):
    configs = [program.config(lambda a, b=b: b + a["n"] / b * 100, BLOCK=b) for b in (256, 2048)]

    def run(n, **flags):
        kernel, size = program.start(bodies.double, configs, flags=flags), n
        if grows == "only the length":
            size = 8192
        kernel[blocks](ramp(size), torch.empty(size), n)
        return winner(kernel), *program.outcomes

    assert run(200) == (256, "tuned")
    assert run(8192, frozen=True) == (256, "misses")
    assert [run(8192), run(200), run(8192)] == [(2048, "tuned"), (256, "hits"), (2048, "hits")]
    assert len(program.launches) == 1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("blank", [0.0, float("nan")])
@pytest.mark.parametrize("later", ["in the same process", "in another"])
def test_a_check_on_blank_data_is_made_again_on_real_data(program, blank, later):
    configs = [program.config(size, BLOCK=size) for size in (32, 128, 256)]
    kernel, x, sums = program.start(bodies.row_sums, configs), torch.rand(2, 100), torch.empty(2)
    for _ in range(3):
        kernel[(2,)](torch.full((2, 100), blank), sums, 100)
    assert (winner(kernel), "blank data" in program.said) == (32, True)
    if later == "in another":
        kernel = program.start(bodies.row_sums, configs)
    kernel[(2,)](x, sums, 100)
    assert torch.allclose(sums, x.sum(1))
    program.launches.clear()
    kernel[(2,)](x, sums, 100)
    program.start(bodies.row_sums, configs)[(2,)](x, sums, 100)
    assert (len(program.launches), program.said, "run" in vars(kernel)) == (1, "", False)


def floor_blocks(meta):
    return (meta["n"] // meta["BLOCK"],)


@pytest.mark.parametrize("n", [N, 128])
def test_a_lost_vote_stays_with_its_key_and_ends_with_its_grid(program, n):
    configs = by_cost(program, 64, 4, 2)
    assert doubled(program, configs, key=["n"], grid=floor_blocks) == 4
    assert doubled(program, configs, key=["n"], grid=floor_blocks) == 4
    assert len(program.launches) == 1
    assert [doubled(program, configs, n, ["n"]) for _ in range(2)] == [64, 64]
    assert len(program.launches) == 1


def test_a_crash_keeps_a_config_out_of_other_keys_trials_but_not_their_answers(program):
    configs = by_cost(program, 64, 128)
    doubled(program, configs, 90, ["n"])
    (best,) = winners(program.records())
    elsewhere = best.problem.replace(n=91)
    with Store(program.out.with_name("store.db")) as store:
        store.add(
            [dataclasses.replace(best, problem=elsewhere, status=Status.CRASHED, time_us=None)]
        )
    assert [doubled(program, configs, n, ["n"]) for n in (90, 91, 92)] == [64, 128, 128]
    assert doubled(program, configs, 91, ["n"], flags={"retry": True}) == 64


def test_what_the_last_release_stored_bars_nothing_and_serves_a_frozen_run(program):
    def as_released(record):
        if record.config["BLOCK"] == 64:
            record = dataclasses.replace(record, status=Status.WRONG_RESULT, time_us=None)
        return dataclasses.replace(record, call=None)

    doubled(program, configs := by_cost(program, 64, 128, 32)[::-1])
    flags = rewrite(program, as_released)
    assert doubled(program, configs, flags=flags | {"frozen": True}) == 128
    assert program.outcomes == {"hits": 1}
    assert doubled(program, configs, flags=flags) == 64
    assert winners(program.records())[0].config["BLOCK"] == 64
    assert program.verdicts("BLOCK") == {64: "wrong_result"}


@pytest.mark.parametrize(
    ("deaths", "is_skipped", "is_stored"),
    [
        ([("killed", True)], False, False),
        ([("killed", True), ("killed", True)], True, False),
        ([("crashed", False)], True, False),
        ([("crashed", True)], True, True),
    ],
)
def test_only_a_crash_after_other_configs_passed_is_blamed(program, deaths, is_skipped, is_stored):
    configs = by_cost(program, 64, 128)
    doubled(program, configs, 90, ["n"])
    (best,) = winners(program.records())
    crash = dataclasses.replace(best, status=Status.CRASHED, time_us=None)
    for number, (how, others_passed) in enumerate(deaths):
        with host.CrashNote() as note, note.naming(crash.config, lambda: crash, others_passed):
            (path,) = (p for p in host.run_folder().glob("*.running") if "left" not in p.name)
            report = "Fatal Python error: Segmentation fault\n" * (how == "crashed")
            path.with_suffix(f".left{number}.running").write_text(path.read_text() + report)
    assert doubled(program, configs, 91, ["n"]) == (128 if is_skipped else 64)
    assert bool(program.verdicts("BLOCK")) == is_stored


@pytest.mark.parametrize("calls_super", [False, True])
def test_a_frozen_guess_never_reaches_a_librarys_own_cache(program, calls_super):
    saved = []

    class Remembering(Autotuner):
        def run(self, *args, **kwargs):
            if calls_super:
                super().run(*args, **kwargs)
            else:
                self.nargs = dict(zip(self.arg_names, args, strict=False))
                pruned = self.prune_configs(kwargs)
                self.best_config = min(pruned, key=lambda c: self._bench(*args, config=c, **kwargs))
                self.fn.run(*args, **kwargs, **self.best_config.all_kwargs())
            saved.append(winner(self))

    configs = by_cost(program, 64, 128)[::-1]
    kernel = program.start(bodies.double, configs, kind=Remembering, flags={"frozen": True})
    for _ in range(2):
        kernel[blocks](ramp(), y := torch.empty(N), N)
        assert (y.equal(2 * ramp()), winner(kernel)) == (True, 128)
    assert (saved, program.outcomes) == ([], {"misses": 1})
    doubled(program, configs, kind=Remembering)
    assert saved == [64]


def test_a_frozen_miss_takes_the_winner_in_tritons_disk_cache_and_adds_none(program, monkeypatch):
    disk = {}

    def check_disk_cache(tuner, key, configs, bench):
        """Triton's own needs a GPU. It also keys a winner by the list."""
        if (entry := (key, json.dumps([c.kwargs for c in configs]))) not in disk:
            bench()
            disk[entry] = tuner.cache[key]
        tuner.cache[key] = disk[entry]

    monkeypatch.setattr(Autotuner, "check_disk_cache", check_disk_cache)
    configs = [triton.Config({"BLOCK": size}) for size in (32, 64, 128)]
    options = {"cache_results": True, "flags": {"frozen": True}}
    assert (doubled(program, configs, **options), disk) == (32, {})
    disk[("torch.float32",) * 2, json.dumps([c.kwargs for c in configs])] = configs[1]
    assert (doubled(program, configs, **options), len(disk)) == (64, 1)


def test_a_snapshot_holds_until_its_config_proves_wrong(program):
    def run(**flags):
        program.out.unlink(missing_ok=True)
        return doubled(program, configs, flags=flags), len(program.launches)

    configs = [program.config(cost, BLOCK=size) for cost, size in ((100, 64), (104, 128))]
    run()
    (best,) = winners(read_results(program.out))
    with Store(program.out.with_name("store.db")) as store:
        store.save_snapshot("v1", pins_from)
        store.retract(store.uploads()[0].id)
        assert (run(snapshot="v1"), program.said) == ((64, 1), "")
        store.add([dataclasses.replace(best, status=Status.WRONG_RESULT, time_us=None)])
        assert run(snapshot="v1") == (128, 1)
    assert f"in snapshot v1: passed over {best.config}" in program.said


def test_widening_finds_configs_that_a_later_run_can_use_but_not_forged_ones(program):
    configs = [program.config(lambda a: 100 / a["num_warps"], BLOCK=b, FAULT="") for b in (64, 128)]
    doubled(program, configs, flags={"widen": True})
    (best,) = winners(program.records())
    assert (best.config["num_warps"], Tag.WIDENED in best.tags) == (32, True)
    forged = [
        dataclasses.replace(best, config=best.config.replace(**knobs), time_us=best.time_us / 2)
        for knobs in ({"FAULT": "is off by one"}, {"ir_override": "x.ptx"}, {"BLOCK": 1024})
    ]
    assert all(record.stage is Stage.FINAL for record in forged)
    write_results(program.out, [*program.records(), *forged])
    kernel = program.start(bodies.double, configs, flags={"widen": True})
    kernel[blocks](ramp(), y := torch.empty(N), N)
    assert (kernel.best_config.num_warps, y.equal(2 * ramp()), len(program.launches)) == (
        32,
        True,
        1,
    )
