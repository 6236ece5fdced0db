"""Builds what a GPU host would, with the real compilers, and says what it built."""

import hashlib
import json
import os

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime import driver
from triton.runtime.build import compile_module_from_src
from triton.runtime.jit import MockTensor

from gemmtune.tuner.gpu.compiling.compiler import OfflineDriver
from gemmtune.tuner.run import saving

LAUNCHER = """#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "stub", "it loads", -1};
PyMODINIT_FUNC PyInit_stub(void) { return PyModule_Create(&module); }"""


@triton.jit
def fill(y, VALUE: tl.constexpr):
    tl.store(y, VALUE)


def binary(value):
    kernel = fill.warmup(MockTensor(tl.int32), value, grid=(1,))
    return hashlib.sha256(kernel.kernel + kernel.asm["ttir"].encode()).hexdigest()


def note(*, metadata, cache_hit, **_):
    compiled.extend([metadata["target"].arch] * (not cache_hit))


compiled = []
triton.knobs.compilation.listener = note
driver.set_active(OfflineDriver(GPUTarget("cuda", int(os.environ.get("ARCH", "90")), 32)))
if late_ptxas := os.environ.get("LATE_PTXAS"):
    make_backend(driver.active.get_current_target()).hash()
    os.environ["TRITON_PTXAS_PATH"] = late_ptxas
if os.environ.get("TRIAL"):
    with saving.paused():
        winner, loser = binary(1), binary(3)
binaries = [binary(1), binary(2)]
assert compile_module_from_src(LAUNCHER, "stub").__doc__ == "it loads"
if os.environ.get("OTHER_CARD"):
    driver.set_active(OfflineDriver(GPUTarget("cuda", 80, 32)))
    binary(1)
print(json.dumps({"binaries": binaries, "compiled": compiled}))
