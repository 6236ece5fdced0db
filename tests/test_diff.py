"""What `diff` calls a kernel's baseline."""

import pytest

from gemmtune.tuner.export.diff import compare
from gemmtune.tuner.kernels import races_the_vendor
from gemmtune.tuner.results import all_standings
from gemmtune.tuner.values import DEFAULT_TRITON, Knobs, OpProblem, Toolchain
from tests.support import made_up_measurement

CALLABLE = {
    "toolchain": Toolchain("my:scan", "abc", DEFAULT_TRITON),
    "problem": OpProblem("scan", {"m": 1}),
    "config": Knobs(CHUNK=64),
}


@pytest.mark.parametrize(("fields", "peer"), [({}, "vendor library"), (CALLABLE, "default config")])
def test_diff_names_the_baseline_that_drifted(fields, peer):
    sides = (all_standings([made_up_measurement(baseline_us=us, **fields)]) for us in (20, 22))
    (change,) = compare(*sides)
    assert change.detail.endswith(f", the {peer} +10.0%")


def test_a_replayed_engines_kernel_is_held_to_its_default_row_too():
    assert not races_the_vendor("replayed:vllm.block_fp8", "scaled_gemm")
    assert races_the_vendor("replayed:gemm", "scaled_gemm")
