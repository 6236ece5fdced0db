"""Everything besides the config that decides which binary runs."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from packaging.version import Version

from gemmtune.tuner.errors import InputError, quote

# The portable kernel's name, and the kernel that a question means unless it names another.
# The first name is part of that kernel's hashed source, so renaming it would outdate its results.
BUILTIN_KERNEL = DEFAULT_KERNEL = "gemm"
# Stands for the best of the built-in kernels. No kernel has this name.
AUTO_KERNEL = "auto"
# Begins the kernel name of results that were replayed from a recording.
REPLAYED = "replayed:"


class TritonVersion(NamedTuple):
    """Compares as numbers, so 3.10 is later than 3.9 and 3.6 equals 3.6.0."""

    major: int
    minor: int
    patch: int = 0

    @classmethod
    def parse(cls, text: object) -> "TritonVersion":
        """A suffix, as in `3.6.0+git1234`, is dropped: records' ids hold only the numbers."""
        if len(numbers := _release_numbers(str(text))) < 2:
            raise InputError(f"a Triton version is written like 3.6 or 3.6.0, not {quote(text)}")
        return cls(*numbers[:3])

    @classmethod
    def parse_if_given(cls, text: str | None) -> "TritonVersion | None":
        return cls.parse(text) if text else None

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}.{self.patch}"


@lru_cache(maxsize=64)  # every line of a results file has a version
def _release_numbers(text: str) -> tuple[int, ...]:
    try:
        return Version(text).release
    except ValueError:
        return ()


DEFAULT_TRITON = TritonVersion(3, 6)


@dataclass(frozen=True, slots=True, order=True)
class Toolchain:
    kernel: str
    kernel_hash: str
    triton: TritonVersion
    # The environment variables that change code generation, sorted by name.
    env: tuple[tuple[str, str], ...] = ()
