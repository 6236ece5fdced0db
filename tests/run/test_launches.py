"""`--all-kernels`: kernels that have no autotuner."""

import dataclasses
import json
import re
import sys
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import Autotuner
from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

from gemmtune.tuner.devices import find_device
from gemmtune.tuner.gpu.checking.effects import effects_of
from gemmtune.tuner.gpu.compiling.compiler import OfflineDriver, compile_for, target_of
from gemmtune.tuner.gpu.compiling.footprint import judge_build
from gemmtune.tuner.gpu.compiling.pool import build_in_forks
from gemmtune.tuner.gpu.recorded.source import KernelSource
from gemmtune.tuner.interception import JitCall
from gemmtune.tuner.results import write_results
from gemmtune.tuner.run import choice
from gemmtune.tuner.run.closing import closing_lines
from gemmtune.tuner.run.interpreter import Interpreter
from gemmtune.tuner.run.launches import watch
from gemmtune.tuner.run.launches.space import AS_WRITTEN, LaunchSpace, hazard
from gemmtune.tuner.run.machine import Gpu
from gemmtune.tuner.values import Knobs, Status
from tests.support import run_cli

from . import bodies

pytestmark = pytest.mark.compiler

INTERPRET = InterpretedFunction.run


class Server:
    """A program whose launches take what `cost` says of their warps and their lengths."""

    def __init__(self, program, monkeypatch):
        self.program, self._monkeypatch, self.warps = program, monkeypatch, []
        self.cost, self.miscompiles = (lambda warps, length: 1000 / warps), lambda warps: False

        def run(jit, *args, **kwargs):
            self.note(warps := kwargs.get("num_warps", 4), args)
            return INTERPRET(jit, *args[:5], *[1] * self.miscompiles(warps), **kwargs)

        monkeypatch.setattr(InterpretedFunction, "run", run)
        monkeypatch.setattr(watch, "_LEAST_PROGRAMS", 1)  # the interpreter runs them one by one
        monkeypatch.setattr(triton.JITFunction, "_do_compile", triton.JITFunction._do_compile)
        monkeypatch.setattr(triton.knobs.runtime, "interpret", True)

    def note(self, warps, args):
        # The interpreter has no IR, so each run watches one launch to see what it touches.
        if "create_dot" not in vars(interpreter_builder):
            self.warps.append(warps)
        self.program.pass_time(self.cost(warps, int(args[1].flatten()[0])))

    def start(self, body=bodies.gather, **flags):
        self._monkeypatch.setattr(watch, "_keys", [])
        self._monkeypatch.setattr(watch, "_spent_seconds", 0.0)
        self.kernel = self.program.start(body, [], flags={"all_kernels": True} | flags).fn
        self.warps.clear()
        return self

    def call(self, times=1, length=0, programs=1, value=1.0, **options):
        """Gives the warps of the last launch."""
        x, lengths = torch.full((programs * 16,), value), torch.tensor([length], dtype=torch.int32)
        for _ in range(times):
            self.kernel[(programs,)](x, lengths, y := torch.zeros_like(x), 16, BLOCK=16, **options)
        self.y = y
        return self.warps[-1]

    def table(self):
        return "\n".join(closing_lines(self.program.tallied))


@pytest.fixture
def server(program, monkeypatch):
    return Server(program, monkeypatch)


def test_a_launch_is_tuned_at_its_second_call_and_only_runs_with_the_flag_use_the_answer(server):
    assert [server.start().call(), server.call()] == [4, 32]
    assert server.y.unique().tolist() == [1]
    table = server.table()
    assert "100%   8.00x  tests.run.bodies.gather  tests/run/test_launches.py:" in table
    assert "num_warps=32  for 1+ programs" in table
    for flags in ({}, {"frozen": True}):
        assert (server.start(**flags).call(3), server.warps) == (32, [32] * 3)
    assert (server.start(all_kernels=False).call(3), server.warps) == (4, [4] * 3)


@pytest.mark.parametrize(("cost", "wanted"), [(98, 4), (96, 2)])
def test_options_must_be_three_per_cent_faster(server, cost, wanted):
    server.cost = lambda warps, length: {4: 100, 2: cost}.get(warps, 200)
    assert (server.start().call(2), server.start().call()) == (wanted, wanted)
    assert len(server.warps) == 1


def test_options_must_give_the_results_of_the_launch_as_written_whatever_most_give(server):
    server.miscompiles = lambda warps: warps != 4
    assert (server.start().call(2), server.y.unique().tolist()) == (4, [1])
    assert set(server.program.verdicts("num_warps").values()) == {"wrong_result"}


def test_each_size_and_each_launchs_own_options_have_their_own_answer(server):
    server.cost = lambda warps, length: 100 * abs(warps - length) + 100
    server.start()
    assert [server.call(2, 1), server.call(2, 8, programs=4)] == [1, 8]
    server.start(frozen=True)
    assert [server.call(1, 1), server.call(1, 8, 5), server.call(1, 1, num_warps=2)] == [1, 8, 2]
    assert server.program.outcomes == {"hits": 2, "misses": 1}


def test_options_that_lose_on_other_data_give_way_to_those_that_lose_on_none(server):
    costs = {10: {4: 100, 8: 50, 2: 90}, 1000: {4: 100, 8: 110, 2: 95}}
    server.cost = lambda warps, length: costs[length].get(warps, 200)
    assert [server.start().call(2, 10), server.call(2, 1000), server.call(9, 10)] == [8, 2, 2]
    assert (server.start(frozen=True).call(1, 10), len(server.warps)) == (2, 1)


def test_a_frozen_run_holds_its_answer_to_the_launch_as_written_on_new_data(server):
    server.cost = lambda warps, length: {4: 100, 8: 50, 2: 90}.get(warps, 200)
    server.start().call(2)
    server.miscompiles = lambda warps: warps == 8
    assert (server.start(frozen=True).call(1, 1000), server.y.unique().tolist()) == (2, [1001])


def test_dummy_data_is_no_evidence_and_a_capture_takes_the_stored_answer(server, monkeypatch):
    assert (server.start().call(5, value=0.0), server.program.records()) == (4, [])
    assert "stays as written: it has only been given blank data" in server.table()
    assert server.call(3) == 32
    monkeypatch.setattr(Interpreter, "is_capturing", lambda self: True)
    assert (server.start().call(1, 77, value=0.0), server.call(3, programs=4)) == (32, 4)
    assert len(server.warps) == 4


def test_time_is_spent_only_on_what_takes_the_time_and_within_the_budget(server):
    server.cost = lambda warps, length: length / warps
    server.start(budget=1e-9).call(2, 40_000)
    assert server.call(4, 40_000, programs=4) == 4
    assert "budget is spent" in json.dumps(server.program.tallied)
    server.start().call(1, 4_000_000, programs=8)
    server.kernel = InterpretedFunction(bodies.double)
    server.kernel[(1,)](x := torch.ones(16), x * 4000, 16, BLOCK=16)
    server.kernel[(1,)](x, x * 4000, 16, BLOCK=16)
    assert "stays as written: too little of the time" in server.table()


@pytest.mark.parametrize(
    ("body", "reason"), [(bodies.locked_add, "waits on other"), (bodies.per_warp, "warp count")]
)
def test_an_unsafe_kernel_is_passed_over_with_the_reason(server, body, reason):
    assert (server.start(body).call(3), set(server.warps)) == (4, {4})
    assert reason in server.table()


def test_an_autotuner_with_one_config_is_tuned_and_one_with_more_keeps_to_its_list(server):
    for warps, wanted in (([2], 32), ([2, 1], 2)):
        kernel = server.start().kernel
        configs = [triton.Config({}, num_warps=count) for count in warps]
        server.kernel = Autotuner(kernel, kernel.arg_names, configs, [], None, None)
        assert server.call(3) == wanted


def test_a_stored_answer_can_only_choose_among_the_options(server):
    server.start().call(2)
    forged = [
        dataclasses.replace(record, config=knobs)
        for record in server.program.records()
        if record.config.get("num_warps") == 32
        for knobs in (Knobs(FAULT=1), Knobs(ir_override="x.ptx"), Knobs(num_warps=3))
    ]
    write_results(server.program.out, forged)
    assert server.start(frozen=True, db=server.program.out.with_name("new.db")).call() == 4


def test_a_compiled_launch_is_switched_behind_tritons_own_cache(server, monkeypatch, tmp_path):
    """The compiler and Triton's launch path are real. The interpreter stands in for the card."""
    device, described = find_device("h100"), []

    def launcher(source, metadata):
        def launch(x, y, z, stream, function, packed, info, enter, leave, *args):
            assert function == f"{metadata.name} for {metadata.shared}"
            server.note(metadata.num_warps, args)
            described.append((info, enter, leave))
            INTERPRET(InterpretedFunction(source.fn.fn), *args, grid=(x, y, z), warmup=False)

        return launch

    class Card(OfflineDriver):
        launcher_cls = staticmethod(launcher)
        utils = SimpleNamespace(
            load_binary=lambda name, code, shared, _: (1, f"{name} for {shared}", 32, 0, 1024),
            get_device_properties=lambda _: {"max_shared_mem": device.shared_bytes_per_block},
            unload_module=id,
        )

    class Machine(Interpreter):
        builds, load, _load, effects = Gpu.builds, Gpu.load, Gpu._load, Gpu.effects

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(triton.runtime.driver, "_active", Card(target_of(device)))
    monkeypatch.setattr(triton.knobs.runtime, "interpret", False)
    monkeypatch.setattr(choice, "Gpu", Machine)
    server.cost = lambda warps, length: 100 * warps
    for flags, wanted in (({}, [4, 1, 1]), ({"frozen": True}, [1, 1, 1])):
        server.start(**flags).kernel = triton.JITFunction(bodies.gather)
        assert [server.call() for _ in range(3)] == wanted
    assert (len(server.warps), server.y.unique().tolist()) == (3, [1])
    assert "tests/run/test_launches.py:" in server.table()
    assert described[-1] == (None, None, None)
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [print])
    assert (server.call(), described[-1][0].get()["name"]) == (1, "gather")
    assert described[-1][1].calls == [print]


@triton.jit
def product(a, b, c, flag, n, HOW: tl.constexpr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)
    total = tl.zeros((32, 32), tl.float32)
    if HOW == "loops":
        for step in range(n):
            total = tl.dot(tl.load(a + at + step * 1024), tl.load(b + at), total)
    if HOW == "polls":
        while tl.load(flag, volatile=True) == 0:
            pass
    tl.store(c + at, total)


def space_of(name, how):
    device, tensor = find_device(name), torch.zeros(8, dtype=torch.float16)
    call = JitCall(product, (tensor, tensor, tensor, tensor, 7, how), {})
    compiled = compile_for(call, device)
    effects = effects_of(compiled, ["a", "b", "c", "flag"])
    return call, effects, LaunchSpace(device, {}, [], effects, judge_build(compiled, device))


def test_the_ir_says_which_options_can_matter_and_whether_a_kernel_waits():
    _, effects, plain = space_of("h100", "polls")
    assert [dict(knobs) for knobs in plain.first_wave()] == [
        {},
        *({"num_warps": n} for n in (1, 2, 8)),
    ]
    assert "waits" in hazard(product, KernelSource(product), {}, effects)
    _, effects, looping = space_of("h100", "loops")
    assert (len(looping.first_wave()), hazard(product, KernelSource(product), {}, effects)) == (
        16,
        "",
    )
    assert Knobs(maxnreg=128) in looping.neighbours(AS_WRITTEN, registers=150)


@pytest.mark.parametrize("name", ["mi300x", "mi350"])
def test_amds_own_options_are_proposed_and_compile(name):
    call, _, space = space_of(name, "loops")
    proposed = space.allowed(space.neighbours(AS_WRITTEN, None))
    wanted = {"num_warps", "num_stages", "waves_per_eu", "matrix_instr_nonkdim"}
    assert {option for knobs in proposed for option in knobs} == wanted | (
        {"kpack"} if name == "mi300x" else set()
    )
    calls = [call._replace(kwargs=knobs.to_json()) for knobs in proposed]
    assert {b.status for _, b in build_in_forks(calls, find_device(name), 2, 60)} == {Status.OK}


def test_the_command_ends_with_each_launchs_line(tmp_path):
    (tmp_path / "serve.py").write_text(
        "import torch\nfrom tests.run.kernels import copy\n"
        "for _ in range(3): copy[(1,)](torch.rand(8), torch.empty(8), 8, BLOCK=8)\n"
    )
    program = ["--all-kernels", "--budget", "5", "--", sys.executable, "serve.py"]
    done = run_cli("run", *program, env={"TRITON_INTERPRET": "1"}, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "tests.run.kernels.copy  serve.py:3" in done.stderr
    assert re.search(r"^all +0 +1 ", done.stderr, re.MULTILINE)


def test_a_launch_through_a_librarys_helper_is_shown_in_the_kernels_own_file(tmp_path):
    (tmp_path / "helper.py").write_text("def launch(kernel, *args): kernel[(1,)](*args)\n")
    (tmp_path / "serve.py").write_text(
        "import torch, triton, triton.language as tl, helper\n"
        "@triton.jit\n"
        "def copy(x, y): tl.store(y, tl.load(x))\n"
        "helper.launch(copy, torch.rand(1), torch.empty(1))\n"
    )
    program = ["--all-kernels", "--", sys.executable, "serve.py"]
    done = run_cli("run", *program, env={"TRITON_INTERPRET": "1"}, cwd=tmp_path)
    assert "serve.copy  serve.py:4" in done.stderr
