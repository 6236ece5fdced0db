"""Finds what can never be used in files of configs, and says why.

Each kind of file has a subpackage, such as `hints`, and an entry in `run.KINDS`. The options,
findings, fixes and output formats are shared.
"""

from .base import Options
from .findings import FORMATS, Finding, Severity
from .hints import lint_hints, refused_configs
from .run import lint_paths, lint_text
