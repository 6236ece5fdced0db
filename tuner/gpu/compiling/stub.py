"""Builds the C launcher that Triton 3.6 needs for each signature, ahead of the first launch.

Each takes half a second, and a search needs a dozen, which the GPU's worker would build one by one.
"""

import contextlib
from typing import Any


def build_stub(compiled: Any) -> None:
    """Into Triton's cache. If it fails, the GPU's worker meets the same error and reports it."""
    with contextlib.suppress(Exception):
        from triton.backends.nvidia import driver

        # Later releases have one launcher for all signatures.
        if "cubin" in compiled.asm and hasattr(driver, "make_launcher"):
            driver.CudaLauncher(compiled.src, compiled.metadata)
