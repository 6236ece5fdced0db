"""Runs a program's `main`, and adds to its report what gemmtune itself took, and what was built.

python -m benchmarks.cold_start.probe MODULE REPORT.json [ARGUMENT...]

After the program's imports it prints a line and waits for one, so that programs can take turns.
"""

import functools
import importlib.util
import json
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

_BINARIES = "gemmtune.tuner.run.binaries"

_seconds: dict[str, float] = {"start-up": 0.0, "gemmtune": 0.0, "triton": 0.0, "c": 0.0, "cpu": 0.0}
_calls: Counter[str] = Counter()
_thread = threading.local()


def _charge(account: str, owner: Any, name: str) -> None:
    """A call's time goes to its account, less that of the charged calls within it."""
    function = getattr(owner, name)

    if is_property := isinstance(function, property):
        function = function.fget

    @functools.wraps(function)
    def timed(*args: Any, **kwargs: Any) -> Any:
        outer, _thread.within = getattr(_thread, "within", 0.0), 0.0
        started, cpu_started = time.perf_counter(), time.thread_time()
        is_outermost, _thread.is_busy = not getattr(_thread, "is_busy", False), True
        try:
            return function(*args, **kwargs)
        finally:
            spent = time.perf_counter() - started
            _seconds[account] += spent - _thread.within
            _calls[account] += 1
            if is_outermost:
                _thread.is_busy = False
                _seconds["cpu"] += time.thread_time() - cpu_started
            _thread.within = outer + spent

    setattr(owner, name, property(timed) if is_property else timed)


def main(module: str, report: Path, *arguments: str) -> None:
    binaries = None
    # An earlier release, which is only timed as a whole, has no such module.
    if "gemmtune.tuner.run.install" in sys.modules and importlib.util.find_spec(_BINARIES):
        binaries = importlib.import_module(_BINARIES)
        _charge("start-up", binaries, "serve_triton")
    import triton.runtime.build
    import triton.runtime.cache
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.backends.nvidia.driver import CudaUtils
    from triton.compiler import CompiledKernel

    # What Triton would do without gemmtune too, though it happens during a choice.
    _charge("triton", triton.JITFunction, "run")
    _charge("triton", triton.runtime.jit.JITCallable, "cache_key")
    _charge("triton", CompiledKernel, "_init_handles")
    _charge("triton", triton.runtime.cache, "triton_key")
    _charge("triton", CUDABackend, "hash")
    _charge("triton", CudaUtils, "__init__")
    _charge("c", triton.runtime.build, "_build")
    if binaries:
        _charge("gemmtune", sys.modules["gemmtune.tuner.run.patch"], "_choose")
        _charge("gemmtune", binaries, "bundles_of")
        for name in ("get_group", "get_file"):
            _charge("gemmtune", binaries._Bundled, name)
    program = importlib.import_module(module)
    getattr(program, "prepare", lambda *_: None)(*arguments)
    print("ready", flush=True)
    sys.stdin.readline()
    program.main(report, *arguments)
    found = {"own_seconds": round(_seconds["gemmtune"], 3), "c_builds": _calls["c"]}
    found["own_start_up_seconds"] = round(_seconds["start-up"], 3)
    # With Triton's part, if it has any. Unlike the others, it holds on a busy host.
    found["own_cpu_seconds"] = round(_seconds["cpu"], 3)
    if dynamo := sys.modules.get("torch._dynamo.utils"):
        found["graphs_compiled"] = dynamo.counters["inductor"]["fxgraph_cache_miss"]
    report.write_text(json.dumps(json.loads(report.read_text()) | found))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
