"""The source of a jit function and of all that it calls, with the global values that they read."""

import __future__

import ast
import hashlib
import inspect
import json
import linecache
import re
import sys
import textwrap
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import triton

from gemmtune.tuner.errors import InputError, quote
from gemmtune.tuner.kernels.source import names_in, source_hash, trees_hash

from .values import from_json, to_json

_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
_DEFINITION = re.compile(r"^def\s", re.MULTILINE)


def name_of(function: FunctionType) -> str:
    """A script is named for its file, as it would be if it were imported."""
    module = function.__module__
    if module in ("__main__", "__mp_main__"):
        spec = getattr(sys.modules.get(module), "__spec__", None)
        module = spec.name if spec else Path(function.__code__.co_filename).stem
    return f"{module}.{function.__qualname__.replace('<locals>.', '')}"


class _Outline(NamedTuple):
    variables: set[str]
    in_signature: set[str]
    attributes: set[str]
    hash: str


@lru_cache(maxsize=1024)
def _outline(source: str) -> _Outline:
    """One parse serves for all, since a warm start waits for it."""
    definition = (tree := ast.parse(source)).body[0]
    assert isinstance(definition, ast.FunctionDef)
    nodes = list(ast.walk(definition))
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    variables = _variables(nodes), _variables(ast.walk(definition.args))
    return _Outline(*variables, attributes, trees_hash([tree]))


class KernelSource:
    def __init__(self, jit: Any) -> None:
        # By name: each function's source, options and scope, as JSON. The kernel is the first.
        self.functions: dict[str, dict[str, Any]] = {}
        self._names: dict[FunctionType, str] = {}
        self.name = self.record(jit)
        # Taken now, since functions that are passed as arguments are recorded later.
        self.hash = self._digest()

    def record(self, jit: Any) -> str:
        function = jit.fn
        if function not in self._names:
            name = name_of(function)
            while name in self.functions:  # two closures of one function
                name += "'"
            self._names[function] = name
            described = self.functions[name] = {"source": _source_of(jit)}
            options = getattr(jit, "kwargs", vars(jit))  # the interpreter keeps them as given
            described["options"] = {key: options[key] for key in _JIT_OPTIONS if options.get(key)}
            described["is_constexpr"] = type(jit).__name__ == "ConstexprFunction"
            if type(jit).__name__ == "GluonJITFunction":
                described["is_gluon"] = True
            described["scope"] = self._scope(function, _outline(described["source"]))
        return self._names[function]

    def _scope(self, function: FunctionType, outline: _Outline) -> dict[str, Any]:
        known = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
        # A local variable is no global, whatever the module calls its own variables.
        visible = {*names_in(function.__code__), *function.__code__.co_freevars}
        used = ((outline.variables & visible) | outline.in_signature) & known.keys()
        return {name: self._value(known[name], outline.attributes) for name in sorted(used)}

    def _value(self, value: Any, attributes: set[str]) -> Any:
        described = to_json(value, self.record)
        if not isinstance(value, ModuleType) or "import" in described:
            return described
        names = sorted(attributes & vars(value).keys())
        return {"module": {n: self._value(vars(value)[n], attributes - {n}) for n in names}}

    def _digest(self) -> str:
        """Comments, formatting, decorators and the rest of the file do not count."""
        parts = [
            # The scope shows Gluon as well, and stored hashes were taken without that mark.
            {name: part for name, part in function.items() if name != "is_gluon"}
            | {"source": _outline(function["source"]).hash}
            for function in self.functions.values()
        ]
        text = json.dumps(parts, sort_keys=True, default=list)
        return hashlib.sha256(text.encode()).hexdigest()[:12]


class Rebuilder:
    """Defines recorded functions again. Nothing else of their modules is run."""

    def __init__(self, functions: Mapping[str, Any]) -> None:
        self._functions = functions
        self._built: dict[str, Any] = {}

    def function(self, name: str) -> Any:
        if name not in self._built:
            described = self._functions[name]
            source, scope = described["source"], {"__name__": "recorded"}
            match ast.parse(source).body:
                case [ast.FunctionDef(name=own_name, decorator_list=[])]:
                    self._built[name] = None  # a function may call itself
                    scope |= {key: self.value(value) for key, value in described["scope"].items()}
                case _:
                    raise InputError(f"the source of {quote(name)} is not one function")
            # Triton reads a function's source through `inspect`, which looks here.
            file = f"<recorded {name} {source_hash([source])}>"
            linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
            exec(compile(source, file, "exec", __future__.annotations.compiler_flag), scope)
            plain = scope[own_name]
            if described["is_constexpr"]:
                self._built[name] = triton.constexpr_function(plain)
            elif described.get("is_gluon"):
                from triton.experimental.gluon._runtime import GluonJITFunction

                self._built[name] = GluonJITFunction(plain, **described["options"])
            else:
                self._built[name] = triton.JITFunction(plain, **described["options"])
            scope[own_name] = self._built[name]
        return self._built[name]

    def value(self, described: Any) -> Any:
        if not isinstance(described, dict) or "module" not in described:
            return from_json(described, self.function)
        module = ModuleType("recorded")
        vars(module).update({name: self.value(part) for name, part in described["module"].items()})
        return module


def _source_of(jit: Any) -> str:
    """A library may have rewritten `src`. The interpreter's wrapper has none."""
    if source := getattr(jit, "src", None):
        return str(source)
    decorated = textwrap.dedent(inspect.getsource(jit.fn))
    return decorated[next(_DEFINITION.finditer(decorated)).start() :]


def _variables(nodes: Iterable[ast.AST]) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name)}
