"""A whole model as one ONNX graph: `to_torch`, with a table's columns before it and the classes' names after it."""

import logging
import unicodedata
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import pandas as pd
import torch
from onnx import TensorProto, helper, numpy_helper

from ccl_dist.core.errors import UserError
from ccl_dist.model.heads import Heads
from ccl_dist.model.inputs import TableColumns
from ccl_dist.model.model import Model
from ccl_dist.tables.categories import MISSING
from ccl_dist.tables.features import Category, Number, Preprocessing, Vector
from ccl_dist.tables.table import ALWAYS, Conventions, Table, missing_numbers

OPSET, ML_OPSET = 18, 3
MAX_BYTES = 2_000_000_000  # protobuf's limit for one file, less room for the graph
GRAPH_FORMAT = 1
UNSEEN = "unseen"
ROWS = "n"


def to_onnx(model: Model) -> onnx.ModelProto:
    proto, answers = _network(model)
    graph, before, after = proto.graph, Nodes("ccl/inputs"), Nodes("ccl/answers")
    outputs = [
        helper.make_value_info(after.op("Identity", value.name, out=name), value.type)
        for name, value in zip(answers, graph.output, strict=True)
    ]
    heads = model.find(Heads) or Heads({}, {})
    for task, classes in heads.classes.items():
        prefix = heads.prefix(task)
        after.op("Gather", after.constant(classes, object), f"{prefix}prediction", out=f"{prefix}class")
        outputs.append(helper.make_tensor_value_info(f"{prefix}class", TensorProto.STRING, [ROWS]))

    if isinstance(model.first, TableColumns):
        taken = [UNSEEN, *(output.name for output in outputs)]
        encode_columns(before, model.first.preprocessing, graph.input[0].name, taken)
        if before.nodes[-1].output == [UNSEEN]:
            outputs.append(helper.make_tensor_value_info(UNSEEN, TensorProto.INT64, [ROWS]))
            proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", ML_OPSET))
    else:
        before.op("Identity", before.input("images", TensorProto.FLOAT, *model.first.shape), out=graph.input[0].name)

    nodes = [*before.nodes, *graph.node, *after.nodes]
    constants = [*before.constants, *graph.initializer, *after.constants]
    graph.CopyFrom(helper.make_graph(nodes, "ccl-dist", before.inputs, outputs, constants))
    helper.set_model_props(proto, {"ccl_dist.format": str(GRAPH_FORMAT)})
    onnx.checker.check_model(proto)
    return proto


def signature(proto: onnx.ModelProto) -> list[str]:
    """A line for each input and output, for the model card."""
    lines = []
    for role, values in (("Input", proto.graph.input), ("Output", proto.graph.output)):
        for value in values:
            tensor = value.type.tensor_type
            shape = ", ".join(str(size.dim_param or size.dim_value) for size in tensor.shape.dim)
            lines.append(f"{role} {value.name}: {TensorProto.DataType.Name(tensor.elem_type).lower()} [{shape}]")
    return lines


def _network(model: Model) -> tuple[onnx.ModelProto, list[str]]:
    """The torch module, under names that no column will have, and what its outputs are to be called."""
    module, example = model.to_torch(), torch.zeros(2, *model.first.shape)
    if sum(tensor.nbytes for tensor in module.state_dict().values()) > MAX_BYTES:
        raise UserError(
            "An ONNX file holds 2 GB at most, and this model is larger. Use to_torch() instead.", code="onnx-too-large"
        )
    try:
        with _quiet():
            program = torch.onnx.export(
                module, (example,), dynamic_shapes=({0: ROWS},), opset_version=OPSET, dynamo=True, verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().splitlines()[0][:300]
        raise UserError(
            f"torch cannot write this network as ONNX ({reason}). Export without --onnx.", code="onnx-failed"
        ) from error
    assert program is not None
    proto = onnx.compose.add_prefix(program.model_proto, "ccl/network/")
    if not proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param:
        raise UserError(
            "This network's code fixes the number of rows, as len(x) does. Use x.shape[0] instead.",
            code="onnx-fixed-rows",
        )
    for node in proto.graph.node:
        node.ClearField("metadata_props")  # stack traces, with this machine's paths
    return proto, list(module(example))


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, and a user can do nothing about those."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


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
    cases += [*feature.spellings, *(unicodedata.normalize("NFD", case) for case in cases)]
    forms = ("{}", " {}", "{} ", "{}.", " {}.", "{}.0")
    spellings = np.array(list(dict.fromkeys(form.format(case) for case in cases for form in forms)), object)
    table = Table.of_frame(pd.DataFrame({"cells": spellings}), "the spellings")
    slots = feature.read(table.read_with(**vars(conventions)), "cells")
    known = slots != MISSING
    lookup = {"keys_strings": spellings[known].tolist(), "values_int64s": slots[known].tolist()}
    return graph.op("LabelEncoder", cells, domain="ai.onnx.ml", default_int64=MISSING, **lookup)
