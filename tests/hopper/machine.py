"""The asynchronous parts of one Hopper SM, with the rules that a kernel must keep to use them.

It follows the PTX manual's account of mbarriers, TMA and wgmma. Warp groups and copies advance in
a seeded random order, and a warp group counts as one thread.
"""

import math

import numpy as np
import torch
from greenlet import getcurrent, greenlet


class HazardError(Exception):
    """On a GPU this would be a hang, a fault, or a result that depends on timing."""


def require(condition, message):
    if not condition:
        raise HazardError(message)


def as_array(tensor):
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


class Barrier:
    def __init__(self, count):
        self.count = self.pending = count
        self.bytes = self.phase = 0

    def update(self, arrivals=0, more_bytes=0):
        self.pending -= arrivals
        self.bytes += more_bytes
        require(self.pending >= 0, "a barrier had more arrivals than its count")
        if self.pending == self.bytes == 0:
            self.pending, self.phase = self.count, self.phase + 1


class Buffer:
    """One block of shared memory."""

    def __init__(self, dtype, shape):
        self.dtype, self.values = dtype, np.full(shape, np.nan)
        self.is_filling = self.is_unfenced = False
        self.readers = 0

    def read(self):
        require(not self.is_filling, "a buffer was read while a copy was filling it")
        return self.values

    def claim(self):
        require(not (self.readers or self.is_filling), "a buffer was overwritten while in use")


class Partition(greenlet):
    def __init__(self, run, speed):
        super().__init__(run)
        self.speed, self.is_ready = speed, lambda: True
        self.may_touch_memory = False
        self.products, self.stores, self.written, self.copies = [], [], [], []


class Machine:
    def __init__(self, draw):
        self.draw, self.loads = draw, []

    def run(self, functions):
        """Speeds differ up to a thousandfold, so that any partition may race ahead or lag."""
        partitions = [Partition(f, 10 ** self.draw.uniform(0, 3)) for f in functions]
        copy_speed = 10 ** self.draw.uniform(0, 3)
        while not all(partition.dead for partition in partitions):
            ready = [p for p in partitions if not p.dead and p.is_ready()]
            require(ready or self.loads, "deadlock")
            weights = [p.speed for p in ready] + [copy_speed * bool(self.loads)]
            if (chosen := self.draw.choices([*ready, None], weights)[0]) is not None:
                chosen.switch()
            else:
                self.loads.pop(self.draw.randrange(len(self.loads)))()
        is_busy = self.loads or any(p.stores or p.products for p in partitions)
        require(not is_busy, "the program ended with copies or products in flight")

    def pause(self, until=lambda: True):
        getcurrent().is_ready = until
        getcurrent().parent.switch()

    def await_earlier_kernels(self):
        getcurrent().may_touch_memory = True

    def touch_memory(self):
        require(getcurrent().may_touch_memory, "memory was touched while the kernel ahead ran")

    def wait(self, barrier, parity):
        require(isinstance(barrier.value, Barrier), "a barrier was used before it was initialised")
        self.pause(lambda: barrier.value.phase % 2 != parity)

    def arrive(self, barrier, pred=True):
        barrier.value.update(arrivals=int(pred))
        self.pause()

    def expect(self, barrier, count):
        barrier.value.update(arrivals=1, more_bytes=count)

    def load(self, matrix, origin, barrier, view):
        buffer, (inside, source) = view.value, self._window(matrix, origin, view)
        buffer.claim()
        buffer.is_filling = True

        def land():
            buffer.values, buffer.is_filling = np.zeros(matrix.block_shape), False
            buffer.values[inside] = as_array(source)
            barrier.value.update(more_bytes=-math.prod(matrix.block_shape) * source.element_size())

        self.loads.append(land)
        self.pause()

    def copy(self, buffer, values):
        """By cp.async."""
        buffer.claim()
        buffer.is_filling = True
        getcurrent().copies.append((buffer, values))

    def arrive_after_copies(self, barrier, increment_count):
        """Every thread of the calling warp does."""
        copies, getcurrent().copies = getcurrent().copies, []

        def land():
            for buffer, values in copies:
                buffer.values, buffer.is_filling = np.array(values), False
            barrier.value.update(arrivals=0 if increment_count else 32)

        self.loads.append(land)
        self.pause()

    def store(self, matrix, origin, view):
        buffer, (inside, target) = view.value, self._window(matrix, origin, view)
        require(not buffer.is_unfenced, "TMA read a buffer with no fence after its stores")
        buffer.readers += 1

        def drain():
            target.copy_(torch.from_numpy(buffer.values[inside]))
            buffer.readers -= 1

        getcurrent().stores.append(drain)
        self.pause()

    def store_wait(self, pending):
        _retire(getcurrent().stores, pending)

    def write(self, buffer, values):
        buffer.claim()
        buffer.values, buffer.is_unfenced = np.array(values, np.float64), True
        getcurrent().written.append(buffer)

    def fence(self):
        while getcurrent().written:
            getcurrent().written.pop().is_unfenced = False

    def start_product(self, buffers, on_completion):
        def complete():
            for buffer in buffers:
                buffer.readers -= 1
            on_completion()

        for buffer in buffers:
            buffer.readers += 1
        getcurrent().products.append(complete)
        self.pause()

    def wait_for_products(self, pending):
        _retire(getcurrent().products, pending)

    def _window(self, matrix, origin, view):
        """The part of a block that lies inside the matrix: its slices, and the memory."""
        self.touch_memory()
        require(list(view.shape) == matrix.block_shape, "a buffer is not its descriptor's block")
        require(origin[-1] * matrix.base.element_size() % 16 == 0, "a block is not aligned")
        whole = matrix.base.as_strided(matrix.shape, matrix.strides)
        spans = zip(origin, matrix.block_shape, strict=True)
        memory = whole[tuple(slice(start, start + size) for start, size in spans)]
        return tuple(map(slice, memory.shape)), memory


def _retire(queue, pending):
    """Work ends as late as the kernel allows, which is when a missing wait shows."""
    while len(queue) > pending:
        queue.pop(0)()
