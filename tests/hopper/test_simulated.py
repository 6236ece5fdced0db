"""The Hopper kernel's source gives right values, whatever order its warp groups run in."""

import inspect
import textwrap
from dataclasses import replace

import pytest
import torch
from threadpoolctl import threadpool_limits

from gemmtune.tuner.devices import load_device
from gemmtune.tuner.gpu.checking.operands import Operands
from gemmtune.tuner.gpu.launching.tensors import bind
from gemmtune.tuner.gpu.timing import sizing
from gemmtune.tuner.kernels import family_of
from gemmtune.tuner.ops import operation_of
from gemmtune.tuner.values import Problem

from . import simulated
from .cases import SCHEDULES, cases
from .machine import HazardError

# With two SMs, each program goes round its ring over several tiles.
DEVICE = replace(load_device("h100"), core_count=2)


@pytest.fixture(autouse=True)
def _one_set_of_inputs(monkeypatch):
    monkeypatch.setattr(sizing, "MOST_INPUT_SETS", 1)
    with threadpool_limits(1):  # the blocks are too small to share out
        yield


def wrong_elements(problem, config, **options):
    kernel, operation = family_of("hopper").load("hopper"), operation_of(problem)
    launch = kernel.plan(DEVICE, problem, config)
    operands = Operands(DEVICE, operation.tensors(problem), torch.device("cpu"))
    [tensors] = operands.sets(launch.tensors())
    reference = operation.reference(problem, tensors, None)
    operands.poison()
    simulated.launch(kernel.function, launch.grid, *bind(kernel, launch, tensors), **options)
    assert operands.guards_are_intact()
    assert "arrivals" not in tensors or not tensors["arrivals"].any()
    return int(reference.count_wrong(tensors)["c"])


@pytest.mark.parametrize("name", SCHEDULES)
def test_every_variant_is_right_on_ragged_sizes(name):
    own = [case for case in cases(DEVICE) if case[1] == SCHEDULES[name].knobs()]
    # Only the few kinds that promote their sums can be unrolled.
    assert len(own) >= (3 if SCHEDULES[name].unroll > 1 else 9)
    for seed, (problem, config) in enumerate(own):
        assert wrong_elements(problem, config, seed=seed) == 0, problem


@pytest.mark.parametrize(
    ("name", "function", "right", "wrong"),
    [
        ("shared", "_produce", "parity ^ 1", "parity"),
        ("shared", "_produce", "META.STAGE_BYTES", "META.STAGE_BYTES - 128"),
        ("shared", "_initialise", "count=ARRIVALS", "count=1"),
        ("shared", "_await_start", "gdc_wait()", "pass"),
        ("shared", "_await_start", "mbarrier.wait(ready, 0)", "pass"),
        ("shared", "accumulate", "index(previous), pred", "index(stage), pred"),
        ("shared", "accumulate", "else META.PARTS,", "else META.PARTS + 1,"),
        ("shared", "store_block", "fence_async_shared()", "pass"),
        ("shared", "_store_by_tma", "tma.store_wait(0)", "pass"),
        ("widest", "_store_by_tma", "CHUNK_BUFFERS - 1", "CHUNK_BUFFERS"),
        ("shared", "_consume", "tma.store_wait(0)", "pass"),
        ("ping-pong", "_consume", "mbarrier.wait(turns.index(TEAM),", "print(end='') and ("),
        ("split", "_produce", "(split + 1) * steps", "(split + 1) * steps - 1"),
    ],
)
def test_the_simulation_catches_a_planted_fault(name, function, right, wrong):
    def edit(code):
        if code.co_name != function:
            return code
        source = textwrap.dedent(inspect.getsource(code))
        assert right in source
        module = compile(source.replace(right, wrong), code.co_filename, "exec")
        return next(part for part in module.co_consts if inspect.iscode(part))

    def is_caught(seed):
        try:
            problem, config = Problem.of(300, 528, 400), SCHEDULES[name].knobs()
            return wrong_elements(problem, config, seed=seed, edit=edit) > 0
        except HazardError:
            return True

    assert any(map(is_caught, range(4)))
