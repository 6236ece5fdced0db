"""The tuned tables of vLLM and SGLang: a JSON file for each layer and card, by token count."""

from gemmtune.tuner.kernels.engines import nearest_key

from .cards import device_named
from .names import TableName
from .reading import EngineTable, edges_between, read_table

__all__ = [
    "EngineTable",
    "TableName",
    "device_named",
    "edges_between",
    "nearest_key",
    "read_table",
]
