"""The hash that ties a measurement to a kernel's source."""

import ast
import hashlib
import inspect
import linecache
import sys
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache, partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

# Triton's version is recorded by itself, and the others shape no binary.
_NOT_FOLLOWED = frozenset({"gemmtune", "numpy", "torch", "triton", *sys.stdlib_module_names})


def source_hash(sources: Iterable[str]) -> str:
    """A digest of Python code that ignores comments, docstrings, imports and formatting."""
    return trees_hash(map(ast.parse, sources))


def trees_hash(trees: Iterable[ast.Module]) -> str:
    """As `source_hash`, for code that is already parsed. It strips the trees in place."""
    digest = hashlib.sha256()
    for tree in trees:
        digest.update(ast.unparse(_CodeOnly().visit(tree)).encode())
    return digest.hexdigest()[:12]


@cache
def files_hash(paths: tuple[Path, ...], *more: str) -> str:
    return source_hash([*(path.read_text("utf-8") for path in paths), *more])


def reachable_source_hash(*roots: Any) -> str:
    """A digest of the files that define these functions, and everything that they refer to.

    A constant that is imported from another file, or held in a closure, counts by its value.
    """
    functions = [function for root in roots for function in _functions_in(root)]
    files, constants = set(), set()
    for function in functions:
        files.add(function.__code__.co_filename)
        for name, value, is_imported in _references(function):
            found = [other for other in _functions_in(value) if _is_followed(other.__module__)]
            functions += [other for other in found if other not in functions]
            if is_imported and _is_constant(value):
                constants.add(f"{name} = {repr(value)!r}")
    sources = sorted(_read(file) for file in files)
    return source_hash([*sources, *sorted(constants)])


def _read(file: str) -> str:
    """Read a file through `linecache`, which also has the cells of a notebook."""
    return "".join(linecache.getlines(file))


def _is_followed(module: str | None) -> bool:
    return module == "__main__" or (module or "").partition(".")[0] not in _NOT_FOLLOWED


def _functions_in(value: Any) -> Iterator[FunctionType]:
    """The Python functions behind a jit function, a wrapper, a partial or a class."""
    if isinstance(value, FunctionType):
        yield value
        value = inspect.unwrap(value)
        if isinstance(value, FunctionType):
            yield value
    elif isinstance(value, partial):
        yield from _functions_in(value.func)
    elif isinstance(value, type):
        yield from (member for member in vars(value).values() if isinstance(member, FunctionType))
    elif type(value).__module__.startswith(("triton.", "functools")):
        for wrapped in ("fn", "value", "__wrapped__"):
            if wrapped in getattr(value, "__dict__", ()):
                yield from _functions_in(getattr(value, wrapped))
    elif inspect.ismethod(value):
        yield from _functions_in(value.__func__)
    elif callable(value):
        yield from _functions_in(type(value))


def _references(function: FunctionType) -> Iterator[tuple[str, Any, bool]]:
    """Each value that a function names, and whether it is defined outside the function's file."""
    names = set(names_in(function.__code__))
    imported = _imported_names(_read(function.__code__.co_filename))
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    found = [(name, cell.cell_contents, True) for name, cell in cells if cell != CellType()]
    scope = function.__globals__
    found += [(name, scope[name], name in imported) for name in names & scope.keys()]
    seen = set()
    for name, value, is_imported in found:
        yield name, value, is_imported
        if isinstance(value, ModuleType) and _is_followed(value.__name__) and value not in seen:
            seen.add(value)
            found += [(name, vars(value)[name], True) for name in names & vars(value).keys()]


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


@lru_cache(maxsize=256)
def _imported_names(source: str) -> frozenset[str]:
    return frozenset(
        alias.asname or alias.name
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ImportFrom) and (node.level or _is_followed(node.module))
        for alias in node.names
    )


def _is_constant(value: Any) -> bool:
    """Whether the value's `repr` is the same in every process."""
    if isinstance(value, tuple | list):
        return all(map(_is_constant, value))
    if isinstance(value, dict):
        return _is_constant(list(value.items()))
    if type(value).__name__ == "constexpr":
        return _is_constant(value.value)
    return value is None or isinstance(value, int | float | str) or type(value).__name__ == "dtype"


class _CodeOnly(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> Any:
        """Skip expressions, which hold no statement and make up most of a tree."""
        return node if isinstance(node, ast.expr) else super().visit(node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node

    def visit_Import(self, node: ast.Import) -> None:
        return None

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        return None
