"""A table's preprocessing as ONNX nodes: one input for each column -> the encoder's matrix."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
from onnx import TensorProto, helper, numpy_helper

from ccl_dist.data.tables.categories import MISSING
from ccl_dist.data.tables.features import Category, Number, Preprocessing, Vector
from ccl_dist.data.tables.missing import ALWAYS, missing_numbers
from ccl_dist.data.tables.table import Conventions, Table

UNSEEN = "unseen"
ROWS = "n"


class Nodes:
    """Parts to add to a graph. Each method gives the name of the value that it made."""

    def __init__(self, scope: str) -> None:
        self.scope = scope
        self.inputs: list[Any] = []
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def input(self, name: str, kind: int, *shape: int) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, kind, [ROWS, *shape]))
        return name

    def constant(self, values: Any, dtype: Any) -> str:
        name = f"{self.scope}/constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name

    def op(self, kind: str, *inputs: str, out: str | None = None, **attributes: Any) -> str:
        name = out or f"{self.scope}/value{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def column(self, values: str) -> str:
        """[n] -> [n, 1]."""
        return self.op("Unsqueeze", values, self.constant([1], np.int64))


def encode_columns(graph: Nodes, preprocessing: Preprocessing, out: str, outputs: Collection[str]) -> None:
    """Make the matrix `out`, and `UNSEEN` [n]: how many of a row's categories the graph does not know."""
    conventions = Conventions(missing=preprocessing.missing, not_missing=preprocessing.not_missing)
    parts, unseen = [], []
    for feature in preprocessing.features:
        name = f"input.{feature.column}" if feature.column in outputs else feature.column
        if isinstance(feature, Category):
            slots = _slots(graph, graph.input(name, TensorProto.STRING), feature, conventions)
            is_set = graph.op("Equal", graph.column(slots), graph.constant(range(feature.width), np.int64))
            parts.append(graph.op("Cast", is_set, to=TensorProto.FLOAT))
            unseen.append(graph.op("Equal", slots, graph.constant(MISSING, np.int64)))
        elif isinstance(feature, Vector):
            vectors = graph.input(name, TensorProto.FLOAT, feature.width)
            parts.append(_standardised(graph, vectors, feature.mean, feature.scale, np.float32))
        else:
            parts += _number(graph, graph.column(graph.input(name, TensorProto.DOUBLE)), feature, conventions)
    graph.op("Concat", *parts, axis=1, out=out)
    if unseen:
        flags = graph.op("Cast", graph.op("Concat", *map(graph.column, unseen), axis=1), to=TensorProto.INT64)
        graph.op("ReduceSum", flags, graph.constant([1], np.int64), keepdims=0, out=UNSEEN)


def _standardised(graph: Nodes, values: str, mean: Any, scale: Any, dtype: Any) -> str:
    return graph.op("Div", graph.op("Sub", values, graph.constant(mean, dtype)), graph.constant(scale, dtype))


def _number(graph: Nodes, values: str, feature: Number, conventions: Conventions) -> list[str]:
    """values [n, 1] -> the features of `Number.encode`."""
    missing = graph.op("IsNaN", values)
    for code in missing_numbers(conventions) if feature.kind == "number" else ():
        missing = graph.op("Or", missing, graph.op("Equal", values, graph.constant(code, np.float64)))
    standard = _standardised(graph, values, feature.mean, feature.scale, np.float64)
    zero, one = graph.constant(0, np.float32), graph.constant(1, np.float32)
    parts = [filled := graph.op("Where", missing, zero, graph.op("Cast", standard, to=TensorProto.FLOAT))]
    if feature.edges[1:]:
        precise = graph.op("Cast", filled, to=TensorProto.DOUBLE)  # two edges may lie very close
        ramps = _standardised(graph, precise, feature.edges[:-1], np.diff(feature.edges), np.float64)
        parts.append(graph.op("Clip", graph.op("Cast", ramps, to=TensorProto.FLOAT), zero, one))
    if feature.flags_missing:
        parts.append(graph.op("Cast", missing, to=TensorProto.FLOAT))
    return parts


def _slots(graph: Nodes, cells: str, feature: Category, conventions: Conventions) -> str:
    """[n]: the feature that each cell sets. ONNX cannot fold text, so the usual spellings are looked up instead."""
    words = [*feature.values, *sorted(ALWAYS), "NaN", "NaT", *conventions.missing]
    cases = [case for word in words for case in (word, word.lower(), word.upper(), word.title(), word.capitalize())]
    forms = ("{}", " {}", "{} ", "{}.", " {}.", "{}.0")
    spellings = np.array(list(dict.fromkeys(form.format(case) for case in cases for form in forms)), object)
    table = Table.of_frame(pd.DataFrame({"cells": spellings}), "the spellings")
    slots = feature.read(table.read_with(**vars(conventions)), "cells")
    known = slots != MISSING
    lookup = {"keys_strings": spellings[known].tolist(), "values_int64s": slots[known].tolist()}
    return graph.op("LabelEncoder", cells, domain="ai.onnx.ml", default_int64=MISSING, **lookup)
