"""The tuned tables of vLLM and SGLang: a JSON file for each layer and card, by token count."""

from gemmtune.tuner.kernels.engines import nearest_key

from .cards import device_named
from .names import TableName
from .reading import EngineTable, edge_counts, edges_between, read_table

__all__ = [
    "EngineTable",
    "TableName",
    "device_named",
    "edge_counts",
    "edges_between",
    "nearest_key",
    "read_table",
]
