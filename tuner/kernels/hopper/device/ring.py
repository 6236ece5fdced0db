"""A place in the ring of stages: the stage, and the parity of its barriers on this lap."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def place_after(steps: gl.tensor, META: gl.constexpr) -> gl.tuple:
    count = gl.cast(steps, gl.uint32)
    return gl.cast(count % META.STAGES, gl.int32), gl.cast(count // META.STAGES & 1, gl.int32)


@gluon.jit
def next_place(stage: gl.tensor, parity: gl.tensor, META: gl.constexpr) -> gl.tuple:
    """A division in every K step would take longer than a narrow tile's wgmmas."""
    wraps = stage == META.STAGES - 1
    return gl.where(wraps, 0, stage + 1), parity ^ wraps
