"""A CUDA or HIP stream, as the stopwatch's queue."""

from collections.abc import Sequence

import torch

from .stopwatch import Call

_SEPARATOR_ELEMENTS = 1024
_CYCLES_PER_US = 2000


class StreamQueue:
    """Work goes to torch's current stream. The default stream cannot be captured."""

    def __init__(self, flush_bytes: int) -> None:
        self._filler = torch.zeros(flush_bytes // 4, device="cuda")
        self._small = torch.zeros(_SEPARATOR_ELEMENTS, device="cuda")
        self.separate()  # loads its kernel before any capture
        # All graphs take their temporaries from this one's pool, since they never run at once.
        self._first: torch.cuda.CUDAGraph | None = None

    def capture(self, calls: Sequence[Call]) -> Call:
        # Not `torch.cuda.graph`, which empties the allocator's cache on every entry.
        graph = torch.cuda.CUDAGraph()
        pool = self._first.pool() if self._first else None
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
        self._first = self._first or graph
        return graph.replay

    def mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def has_passed(self, mark: torch.cuda.Event) -> bool:
        return bool(mark.query())

    def elapsed_us(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float:
        end.synchronize()
        return 1000 * float(start.elapsed_time(end))

    def flush_cache(self) -> None:
        # By reading: a write would leave dirty lines for the timed kernel to pay for.
        self._filler.sum()

    @staticmethod
    def pause(us: float) -> None:
        torch.cuda._sleep(int(us * _CYCLES_PER_US))

    def separate(self) -> None:
        self._small.neg_()
