"""What a compiled kernel does to the tensors that it is given, read from its IR."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from triton._C.libtriton import ir
from triton.compiler import make_backend

# The relative step between neighbouring values. FP8 is only stored, and never computed in.
_EPSILONS = {"f32": 2.0**-23, "f16": 2.0**-10, "bf16": 2.0**-7, "f8": 2.0**-7}
TF32_EPSILON = 2.0**-10

# In order of preference. Gluon has no TTIR, and TRITON_STORE_BINARY_ONLY leaves only the last.
_STAGES = (".ttir", ".ttgir", ".source")
_LOAD = re.compile(r"load|gather|global_to_local|prefetch")
_STORE = re.compile(r"store|scatter|local_to_global")
_ATOMIC = re.compile(r"atomic|descriptor_reduce|tma_reduce")
_OPAQUE = re.compile(r"inline_asm|extern_elementwise")
_STORING_ASSEMBLY = re.compile(
    r"inline_asm.*\b(st|red|atom|multimem|global_store|global_atomic)[._]"
)
_ROUNDING = re.compile(r"arith\.(trunc|add|sub|mul|div)f|itofp|math\.|fp_to_fp|atomic_rmw")
_PRODUCT = re.compile(r"dot|mma")
_COMMUNICATION = re.compile(r"shmem|nccl|multimem|inline_asm.*(\.sys\b|acquire|volatile|\bbra\b)")
# Stands for an address that the kernel loaded, or made from an integer.
_ELSEWHERE = ""


@dataclass(frozen=True)
class Effects:
    # For each tensor that is loaded, the most elements that one program loads of it.
    reads: Mapping[str, float] = field(default_factory=dict)
    writes: frozenset[str] = frozenset()
    # The kernel stores to these, and its last access to them is a load.
    scratch: frozenset[str] = frozenset()
    # Whether it stores through an address that is no argument's, so that no copy can stand in.
    writes_elsewhere: bool = False
    # Whether it uses what an atomic returns, so that its results depend on the programs' order.
    takes_turns: bool = False
    # Of the narrowest type to which it rounds. It is 0 if that is f64.
    epsilon: float = 0.0
    # Whether it polls memory or calls a communication library, and so may wait for others.
    waits: bool = False
    # Whether it has a `dot`, and whether that is in a loop, which is all that stages act on.
    multiplies: bool = True
    is_pipelined: bool = True
    # The elements of its largest tensor. It is 0 where that is not known.
    largest_tile: int = 0
    # Whether it may add in any order, so that its last bits may vary. Assembly could hide that.
    has_atomics: bool = True


def effects_of(compiled: Any, tensors: Sequence[str]) -> Effects:
    """`tensors` names the kernel's tensor and descriptor arguments, in order."""
    files = compiled.metadata_group
    path = next(files[name] for stage in _STAGES for name in files if name.endswith(stage))
    return _effects_in(path, compiled.metadata.target, tuple(tensors))


@lru_cache(maxsize=4096)
def _effects_in(path: str, target: Any, tensors: tuple[str, ...]) -> Effects:
    """The path has Triton's key of the binary in it, and many keys of ours share one binary."""
    context = ir.context()
    ir.load_dialects(context)
    make_backend(target).load_dialects(context)
    module = ir.parse_mlir_module(path, context)
    module.context = context  # the module must not outlive it
    return _Analysis(module).effects(tensors)


def epsilon_of(types: str) -> float:
    """Of the narrowest floating type that the text names."""
    return max((epsilon for name, epsilon in _EPSILONS.items() if name in types), default=0.0)


class _Op(NamedTuple):
    name: str
    operands: list[int]
    results: list[int]
    regions: list[int]
    # The region that holds it. The module has none.
    parent: int | None
    # A function's own name, or that of the function which a call calls.
    symbol: str | None
    is_volatile: bool


class _Analysis:
    """Follows each pointer argument through the IR. Where in doubt, it assumes a write."""

    def __init__(self, module: Any) -> None:
        self._ops: list[_Op] = []
        self._types: dict[int, str] = {}
        # For each region: the arguments of each of its blocks.
        self._blocks: dict[int, dict[int, list[int]]] = defaultdict(dict)
        module.walk(self._note)
        self._owners = {region: op for op in self._ops for region in op.regions}
        self._functions = {op.symbol: op for op in self._ops if op.name == "tt.func"}
        self._entry = self._arguments(self._functions[module.get_entry_func_name()].regions[0])
        self._text = module.str_nodebug()
        self._has_storing_assembly = bool(_STORING_ASSEMBLY.search(self._text))

    def effects(self, tensors: Sequence[str]) -> Effects:
        pointers = list(filter(self._is_pointer, self._entry))
        if len(pointers) != len(tensors):  # an address was given as something other than a tensor
            return Effects(writes_elsewhere=True)
        origins = self._origins(dict(zip(pointers, tensors, strict=True)))
        used = {operand for op in self._ops for operand in op.operands}
        reads: dict[str, float] = defaultdict(float)
        writes: set[str] = set()
        scratch: set[str] = set()
        takes_turns = False
        for op in self._ops:
            is_opaque = bool(_OPAQUE.search(op.name))
            operands = op.operands if is_opaque else filter(self._is_pointer, op.operands)
            touched = {name for operand in operands for name in origins[operand]}
            if is_opaque and self._has_storing_assembly and not touched:
                touched = {_ELSEWHERE}
            does_both = is_opaque or _ATOMIC.search(op.name)
            if does_both or _LOAD.search(op.name):
                for name in touched:
                    reads[name] += self._elements(op)
                scratch |= touched & writes
            if does_both or _STORE.search(op.name):
                writes |= touched
                scratch -= touched
            takes_turns |= bool(_ATOMIC.search(op.name) and used.intersection(op.results))
        reads.pop(_ELSEWHERE, None)
        named = frozenset(writes - {_ELSEWHERE})
        epsilon = max(map(self._epsilon, self._ops))
        products = [op for op in self._ops if _PRODUCT.search(op.name)]
        return Effects(
            reads,
            named,
            named & scratch,
            _ELSEWHERE in writes,
            takes_turns,
            epsilon,
            waits=any(map(self._polls, self._ops)) or bool(_COMMUNICATION.search(self._text)),
            multiplies=bool(products),
            is_pipelined=any("scf.for" in self._enclosing(op) for op in products),
            largest_tile=max(map(self._size, self._types), default=0),
            has_atomics=self._has_storing_assembly
            or any(_ATOMIC.search(op.name) for op in self._ops),
        )

    def _note(self, op: Any) -> None:
        parent = None
        if block := op.get_block():
            parent = block.get_parent().id()
            if block.id() not in self._blocks[parent]:
                arguments = self._values(block.get_argument, block.get_num_arguments())
                self._blocks[parent][block.id()] = arguments
        name = op.get_name()
        symbol = op.get_str_attr("sym_name") if name == "tt.func" else None
        self._ops.append(
            _Op(
                name,
                [op.get_operand(index).id() for index in range(op.get_num_operands())],
                self._values(op.get_result, op.get_num_results()),
                [op.get_region(index).id() for index in range(op.get_num_regions())],
                parent,
                op.get_flat_symbol_ref_attr("callee") if name == "tt.call" else symbol,
                name == "tt.load" and bool(op.get_bool_attr("isVolatile")),
            )
        )

    def _values(self, get: Any, count: int) -> list[int]:
        types = {value.id(): str(value.get_type()) for value in map(get, range(count))}
        self._types |= types
        return list(types)

    def _arguments(self, region: int) -> list[int]:
        return next(iter(self._blocks[region].values()), [])

    def _is_pointer(self, value: int) -> bool:
        return "tt.ptr" in self._types[value] or "tensordesc" in self._types[value]

    def _origins(self, arguments: Mapping[int, str]) -> Mapping[int, set[str]]:
        """For each value, the arguments whose address it may hold."""
        users: dict[int, list[int]] = defaultdict(list)
        for op in self._ops:
            for source, target in self._flows(op):
                users[source].append(target)
        waiting = list(arguments.items())
        for op in self._ops:
            if op.name == "tt.int_to_ptr" or _LOAD.search(op.name) or _OPAQUE.search(op.name):
                waiting += [(value, _ELSEWHERE) for value in filter(self._is_pointer, op.results)]
        # A branch or an unknown region may pass any argument to its block.
        fed = {target for targets in users.values() for target in targets}.union(self._entry)
        blocks = (block for region in self._blocks.values() for block in region.values())
        unfed = [value for block in blocks for value in block if value not in fed]
        names = {name for _, name in waiting}
        waiting += [(value, name) for value in filter(self._is_pointer, unfed) for name in names]
        origins: dict[int, set[str]] = defaultdict(set)
        while waiting:
            value, name = waiting.pop()
            if name not in origins[value]:
                origins[value].add(name)
                waiting += [(user, name) for user in users[value]]
        return origins

    def _flows(self, op: _Op) -> Iterator[tuple[int, int]]:
        """Pairs of values, of which the second may take an address from the first."""
        owner = self._owners.get(op.parent or 0, op)
        sources, targets = op.operands, []
        match op.name, owner.name:
            case "scf.for", _:
                sources, targets = op.operands[3:], [self._arguments(op.regions[0])[1:], op.results]
            case "scf.yield", "scf.for":
                targets = [self._arguments(owner.regions[0])[1:], owner.results]
            case "scf.while", _:
                targets = [self._arguments(op.regions[0])]
            case "scf.yield", "scf.while":
                targets = [self._arguments(owner.regions[0])]
            case "scf.condition", _:
                sources = op.operands[1:]
                targets = [self._arguments(owner.regions[1]), owner.results]
            case "tt.call", _:
                targets = [self._arguments(self._functions[op.symbol].regions[0])]
            case "tt.return", _:
                targets = [c.results for c in self._ops if c.symbol == owner.symbol and c.results]
            case name, _ if name.endswith("yield"):
                targets = [owner.results]
            case "arith.cmpi", _:
                pass
            case name, _ if not (_LOAD.search(name) or _ATOMIC.search(name)):
                yield from ((operand, result) for operand in op.operands for result in op.results)
        for values in targets:
            yield from zip(sources, values, strict=False)

    def _enclosing(self, op: _Op) -> list[str]:
        """The names of the operations that it is in. A function that is called counts as a loop."""
        names = []
        while (op := self._owners[op.parent or 0]).name != "tt.func":
            names.append(op.name)
        return names + ["scf.for"] * (self._arguments(op.regions[0]) != self._entry)

    def _elements(self, op: _Op) -> float:
        """How many elements a program loads with it. A loop's trips are not known."""
        is_once = set(self._enclosing(op)) <= {"scf.if"} and len(op.results) == 1
        return self._size(op.results[0]) if is_once else math.inf

    def _size(self, value: int) -> int:
        return math.prod(map(int, re.findall(r"(\d+)x", self._types[value].split(",")[0])))

    def _polls(self, op: _Op) -> bool:
        if "poll" in op.name:
            return True
        may_see_others = op.is_volatile or _ATOMIC.search(op.name) or "inline_asm" in op.name
        return bool(may_see_others and "scf.while" in self._enclosing(op))

    def _epsilon(self, op: _Op) -> float:
        is_product = _PRODUCT.search(op.name)
        if not (is_product or _ROUNDING.search(op.name)):
            return 0.0
        types = " ".join(
            self._types[value] for value in (op.operands if is_product else op.results)
        )
        least = TF32_EPSILON if is_product and "f64" not in types else 0.0
        return max(least, epsilon_of(types))
