"""Kernel families. The layers above reach every kernel through `family_of`."""

from dataclasses import replace

from gemmtune.tuner.ops.linear import Linear
from gemmtune.tuner.space.base import Explanation
from gemmtune.tuner.space.xla.group_size import parse_under
from gemmtune.tuner.values import BUILTIN_KERNEL, REPLAYED, AnyConfig, AnyProblem, Config, Knobs

from .base import Candidates, Case, Family, Guess, Neighbourhood, SpaceOptions
from .engines import FAMILIES as ENGINE_FAMILIES
from .engines import KERNELS as ENGINE_KERNELS
from .external import External, ExternalOperations
from .hopper.family import Hopper
from .portable.family import Portable
from .repacked.family import Repacked

# The first family that owns a kernel has it.
FAMILIES: list[Family] = [
    Portable(),
    Hopper(),
    Repacked(),
    *ENGINE_FAMILIES,
    External(),
    ExternalOperations(),
]

_UNKNOWN = Family()


def family_of(kernel: str, problem: AnyProblem | None = None) -> Family:
    name = kernel.removeprefix(REPLAYED)
    return next((family for family in FAMILIES if family.owns(name, problem)), _UNKNOWN)


def is_built_in(kernel: str) -> bool:
    return kernel.removeprefix(REPLAYED) in shipped_kernels()


def races_the_vendor(kernel: str, op: str) -> bool:
    """The baseline of a callable, an engine's kernel or a launch is its own default config."""
    return op in Linear.ops and kernel.removeprefix(REPLAYED) not in ENGINE_KERNELS


def baseline_name(kernel: str, op: str) -> str:
    return "vendor library" if races_the_vendor(kernel, op) else "default config"


def explain_text(
    kernel: str, case: Case, text: str, options: SpaceOptions, like: AnyConfig | None = None
) -> Explanation:
    """Explain a config as people write it. `like` is one of the kernel's configs, if known."""
    family = family_of(kernel, case.problem)
    if like is None:
        takes_config = kernel == BUILTIN_KERNEL or (
            isinstance(family, External) and not options.knobs
        )
    else:
        takes_config = isinstance(like, Config)
    if not takes_config:
        return family.explain(case, Knobs.parse(text), options)
    config, unsearched = parse_under(options.rules, text)
    found = family.explain(case, config, options)
    return replace(found, reasons=(*found.reasons, *unsearched))


def shipped_hashes() -> dict[str, str]:
    """Return the source hash of each built-in kernel."""
    hashes = {name: family_of(name).current_hash(name) for name in shipped_kernels()}
    return {name: found for name, found in hashes.items() if found}


def shipped_kernels() -> list[str]:
    return [name for family in FAMILIES for name in family.kernels]
