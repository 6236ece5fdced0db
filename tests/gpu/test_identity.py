"""A kernel's identity changes with everything that shapes its binary."""

import ast
import importlib
import inspect
import linecache
import sys
from pathlib import Path

import pytest

from gemmtune.tuner.gpu.compiling.loader import compiler_variables, program_toolchain
from gemmtune.tuner.kernels import family_of
from gemmtune.tuner.kernels.hopper import family as hopper
from gemmtune.tuner.kernels.portable import family as portable

FILES = {
    "users_helpers": "import triton\nWIDTH = 16\n@triton.jit\ndef fn(x):\n    return x + 1\n",
    "users_sizes": "DEPTH = 4\n",
    "users_kernel": (
        "import triton, gemmtune, users_helpers\nfrom users_sizes import DEPTH\n"
        "@triton.jit\ndef body(x):\n    users_helpers.fn(x * 2)\n"
        "def plan(device, problem, config):\n    return DEPTH, users_helpers.WIDTH\n"
        "KERNEL = gemmtune.Kernel('mine', body, plan)\n"
    ),
}


def hash_with(folder, old, new):
    for name, source in FILES.items():
        (folder / f"{name}.py").write_text(source.replace(old, new))
        sys.modules.pop(name, None)
    importlib.invalidate_caches()
    linecache.clearcache()
    family = family_of("users_kernel:KERNEL")
    return family.hash_of(family.load("users_kernel:KERNEL"))


def test_a_users_hash_follows_helpers_and_constants_but_not_comments(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    edits = [("", ""), ("x * 2", "x * 3"), ("x + 1", "x + 2"), ("= 16", "= 32"), ("= 4", "= 5")]
    hashes = [hash_with(tmp_path, *edit) for edit in edits]
    assert len(set(hashes)) == len(edits)
    assert hash_with(tmp_path, "x + 1", "x + 1  # a comment") == hashes[0]


@pytest.mark.parametrize("sources", [portable.SOURCES, hopper.SOURCES])
def test_our_hash_covers_every_module_that_the_kernel_imports(sources):
    files = set()
    for node in (node for path in sources for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("gemmtune"):
            home = importlib.import_module(node.module)
            names = (getattr(home, alias.name) for alias in node.names)
            modules = (value if inspect.ismodule(value) else home for value in names)
            # Values, errors and the operations' tensors hold no decisions of the kernel's.
            files |= {
                Path(module.__file__).resolve()
                for module in modules
                if module.__name__.split(".")[2] not in ("values", "errors", "ops")
            }
    assert files
    assert files <= {path.resolve() for path in sources}


@pytest.mark.parametrize(
    "name", ["DISABLE_MMA_V3", "TRITON_PTXAS_BLACKWELL_PATH", "AMDGCN_USE_BUFFER_OPS"]
)
def test_a_variable_that_changes_code_generation_is_recorded(name, monkeypatch):
    before = compiler_variables()
    monkeypatch.setenv("MLIR_ENABLE_DUMP", "1")
    assert compiler_variables() == before
    monkeypatch.setenv(name, "0" if name.startswith("AMDGCN") else "1")
    assert name in dict(compiler_variables())


def test_a_variable_counts_by_its_effect_and_not_by_its_spelling(monkeypatch, tmp_path):
    def under(**variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, str(value))
            return compiler_variables()

    assert under(TRITON_DEBUG=0, DISABLE_MMA_V3=0, TRITON_DEFAULT_FP_FUSION="on") == under()
    assert under(TRITON_DEBUG="true") == under(TRITON_DEBUG=1) != under()
    (link := tmp_path / "link").symlink_to(pytest.importorskip("triton").knobs.nvidia.ptxas.path)
    assert under(TRITON_PTXAS_PATH=link) == under()
    for name, build in (("a", "one"), ("b", "one"), ("c", "another")):
        (tmp_path / name).write_text(build)
    a, b, c = (under(TRITON_PTXAS_PATH=tmp_path / name) for name in "abc")
    assert under() != a == b != c


def test_a_programs_answers_hold_whether_or_not_inductor_has_switched_to_its_ptxas(monkeypatch):
    torch, warm = importlib.import_module("torch"), program_toolchain("kernel", "hash", None)
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(Path(torch.__file__).parent / "bin" / "ptxas"))
    assert program_toolchain("kernel", "hash", None) == warm
    monkeypatch.setenv("TRITON_PTXAS_PATH", "/opt/cuda/bin/ptxas")
    assert program_toolchain("kernel", "hash", None) != warm
