"""Runs a Gluon kernel's own source on the CPU, since Triton's interpreter cannot.

Gluon's functions are replaced by numpy, and by the machine in `machine.py`. Layouts are left to
the compiler, which other tests run.
"""

import math
import random
from functools import partial
from types import FunctionType, SimpleNamespace

import numpy as np
import torch

from .machine import Barrier, Buffer, Machine, as_array, require

_LAYOUTS = ("Blocked", "DotOperand", "NVMMADistributed", "Slice", "SwizzledShared")


class Block(np.ndarray):
    """A tensor in registers. As in Triton, `x += y` makes a new one."""

    type = SimpleNamespace(layout=None)
    __iadd__, __imul__ = np.ndarray.__add__, np.ndarray.__mul__

    def to(self, dtype):
        return block(as_array(torch.from_numpy(np.array(self)).to(dtype)))


def block(values):
    return np.asarray(values).view(Block)


class Pointer:
    def __init__(self, memory, offsets=0):
        self.memory, self.offsets = memory.as_strided([memory.numel()], [1]), offsets

    def __add__(self, offsets):
        return Pointer(self.memory, self.offsets + offsets)

    def selected(self, mask):
        offsets, mask = np.broadcast_arrays(self.offsets, mask)
        chosen = np.array(offsets[mask])
        require(((chosen >= 0) & (chosen < len(self.memory))).all(), "an access is out of bounds")
        return torch.from_numpy(chosen), mask


class Shared:
    """A view of shared memory: a list of buffers or barriers, or one of them."""

    def __init__(self, machine, dtype, value, is_transposed=False):
        self.machine, self.dtype, self.value = machine, dtype, value
        self.is_transposed = is_transposed

    @property
    def shape(self):
        return self.value.values.shape

    def index(self, place):
        require(0 <= place < len(self.value), "an index into shared memory is out of bounds")
        return self.value[place]

    def permute(self, order):
        return Shared(self.machine, self.dtype, self.value, not self.is_transposed)

    def load(self, layout=None):
        return block(self.value.read().T if self.is_transposed else self.value.read())

    def store(self, values):
        self.machine.write(self.value, values.T if self.is_transposed else values)


class Pending:
    """The accumulator of a wgmma in flight. Only another wgmma or a wait can take it."""

    def __init__(self, values):
        self.values, self.is_done = values, False


def launch(function, grid, *arguments, seed=0, edit=lambda code: code):
    """The programs run one by one, in a random order. `edit` may replace any function's code."""
    draw = random.Random(seed)
    for program in draw.sample(range(grid[0]), grid[0]):
        names = _gluon(Machine(draw), program, grid[0])
        with np.errstate(all="ignore"):
            _rebound(function, names, {}, edit)(*map(_argument, arguments))


def _argument(value):
    if isinstance(value, torch.Tensor):
        return Pointer(value)
    if hasattr(value, "block_shape"):
        names = ("base", "shape", "strides", "block_shape", "layout")
        fields = {name: getattr(value, name) for name in names}
        return SimpleNamespace(**fields, dtype=value.base.dtype)
    return getattr(value, "variant", value)


def _rebound(function, names, namespaces, edit):
    """The same code, among globals in which Gluon is ours."""
    source = function.fn
    if (namespace := namespaces.get(source.__module__)) is None:
        namespace = namespaces[source.__module__] = {}
        for name, value in source.__globals__.items():
            if name in names:
                value = names[name]
            elif hasattr(value, "fn"):
                value = _rebound(value, names, namespaces, edit)
            elif type(value).__name__ == "constexpr":
                value = value.value
            namespace[name] = value
    return FunctionType(edit(source.__code__), namespace)


def _gluon(machine, program, programs):
    def allocate(dtype, shape, layout):
        slots = [Shared(machine, dtype, Buffer(dtype, shape[1:])) for _ in range(shape[0])]
        return Shared(machine, dtype, slots)

    def load(pointer, mask=True, other=None, cache_modifier=""):
        machine.touch_memory()
        offsets, mask = pointer.selected(mask)
        found = as_array(pointer.memory[offsets])
        undefined = np.nan if found.dtype.kind == "f" else -1
        values = np.full(mask.shape, undefined if other is None else other, found.dtype)
        values[mask] = found
        return block(values)

    def store(pointer, values, mask=True):
        offsets, mask = pointer.selected(mask)
        chosen = torch.from_numpy(np.array(np.broadcast_to(values, mask.shape)[mask]))
        pointer.memory[offsets] = chosen.to(pointer.memory.dtype)

    def atomic_add(pointer, amount, sem, scope):
        old = load(pointer)
        store(pointer, old + amount)
        return int(old)

    def mma(a, b, sums, use_acc=True, is_async=True):
        before = sums.values if isinstance(sums, Pending) else sums
        in_registers = isinstance(a, Block)
        product = ((a if in_registers else a.load()) @ b.load()).astype(before.dtype)
        pending = Pending(block(product + before if use_acc else product))
        buffers = (b.value,) if in_registers else (a.value, b.value)
        machine.start_product(buffers, partial(setattr, pending, "is_done", True))
        return pending

    def mma_wait(outstanding, sums):
        machine.wait_for_products(outstanding)
        found = tuple(s.values if isinstance(s, Pending) and s.is_done else s for s in sums)
        return found if len(found) > 1 else found[0]

    def no_layout(*arguments, **keywords):
        return None

    gl = SimpleNamespace(
        **{name: getattr(torch, name) for name in ("int8", "int32", "uint32", "int64", "float32")},
        **{f"{kind}Layout": no_layout for kind in _LAYOUTS},
        **{name: getattr(np, name) for name in ("abs", "exp2", "expand_dims", "reshape")},
        **dict.fromkeys(("assume", "static_assert"), partial(require, message="a false claim")),
        allocate_shared_memory=allocate,
        arange=lambda start, end, layout: block(np.arange(start, end)),
        atomic_add=atomic_add,
        cast=lambda value, dtype: value,
        cdiv=lambda dividend, divisor: math.ceil(dividend / divisor),
        convert_layout=lambda values, layout, assert_trivial=False: values,
        fma=lambda a, b, c: a * b + c,
        # The kernel's own PTX only moves a value.
        inline_asm_elementwise=lambda text, constraints, inputs, *_: inputs[0],
        load=load,
        maximum=max,
        minimum=min,
        num_programs=lambda axis: programs,
        permute=np.transpose,
        program_id=lambda axis: program,
        rsqrt=lambda values: values**-0.5,
        split=lambda values: (values[..., 0], values[..., 1]),
        static_range=range,
        store=store,
        warp_specialize=lambda partitions, warps, registers: machine.run(
            [partial(function, *arguments) for function, arguments in partitions]
        ),
        where=lambda *arguments: block(np.where(*arguments)),
        zeros=lambda shape, dtype, layout: block(np.zeros(shape)).to(dtype),
        zeros_like=np.zeros_like,
    )
    return {
        "gl": gl,
        "tl": gl,
        "mbarrier": SimpleNamespace(
            MBarrierLayout=no_layout,
            init=lambda barrier, count: setattr(barrier, "value", Barrier(count)),
            wait=machine.wait,
            arrive=machine.arrive,
            expect=machine.expect,
        ),
        "tma": SimpleNamespace(store_wait=machine.store_wait),
        "_async_load": machine.load,
        "_async_store": machine.store,
        "_barrier": machine.pause,
        "_cp_async": lambda view, pointer: machine.copy(view.value, load(pointer)),
        "async_copy": SimpleNamespace(mbarrier_arrive=machine.arrive_after_copies),
        "fence_async_shared": machine.fence,
        "gdc_wait": machine.await_earlier_kernels,
        "warpgroup_mma": mma,
        "warpgroup_mma_wait": mma_wait,
    }
