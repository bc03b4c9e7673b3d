"""A whole model as one ONNX graph: `to_torch`, with a table's columns before it and the classes' names after it.

ONNX refers to a tensor in a graph by its name. So where a function here takes or returns `values` or `cells` as a
string, that is the name of a tensor, and any shape in its docstring is that tensor's.
"""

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

OPSET = 18
ML_OPSET = 3
MAX_BYTES = 2_000_000_000  # protobuf's limit for one file, less room for the graph
GRAPH_FORMAT = 1
"""The version of our graphs, which each file states in its metadata."""
UNSEEN = "unseen"
"""The name of the output that counts a row's unknown categories."""
ROWS = "n"
"""The name of the graph's free dimension."""


def to_onnx(model: Model) -> onnx.ModelProto:
    """Export the model's torch module, and put nodes for its inputs `before` it and for its answers `after` it."""
    proto, answers = _network(model)
    graph = proto.graph
    before = Nodes("ccl/inputs")
    after = Nodes("ccl/answers")
    outputs = []
    for name, value in zip(answers, graph.output, strict=True):
        after.op("Identity", value.name, out=name)
        outputs.append(helper.make_value_info(name, value.type))
    heads = model.find(Heads) or Heads(classes={}, heads={})
    for task, classes in heads.classes.items():
        prefix = heads.prefix(task)
        after.op("Gather", after.constant(classes, object), f"{prefix}prediction", out=f"{prefix}class")
        outputs.append(helper.make_tensor_value_info(f"{prefix}class", TensorProto.STRING, [ROWS]))

    if isinstance(model.first, TableColumns):
        taken = [UNSEEN, *(output.name for output in outputs)]
        encode_columns(before, model.first.preprocessing, out=graph.input[0].name, outputs=taken)
        has_categories = before.nodes[-1].output == [UNSEEN]
        if has_categories:  # they are looked up by an operator of ai.onnx.ml
            outputs.append(helper.make_tensor_value_info(UNSEEN, TensorProto.INT64, [ROWS]))
            proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", ML_OPSET))
    else:
        images = before.input("images", TensorProto.FLOAT, *model.first.shape)
        before.op("Identity", images, out=graph.input[0].name)

    nodes = [*before.nodes, *graph.node, *after.nodes]
    constants = [*before.constants, *graph.initializer, *after.constants]
    graph.CopyFrom(helper.make_graph(nodes, "ccl-dist", before.inputs, outputs, constants))
    helper.set_model_props(proto, {"ccl_dist.format": str(GRAPH_FORMAT)})
    onnx.checker.check_model(proto)
    return proto


def signature(proto: onnx.ModelProto) -> list[str]:
    """Describe each input and output in a line, for the model card."""
    lines = []
    for role, values in (("Input", proto.graph.input), ("Output", proto.graph.output)):
        for value in values:
            tensor = value.type.tensor_type
            shape = ", ".join(str(size.dim_param or size.dim_value) for size in tensor.shape.dim)
            lines.append(f"{role} {value.name}: {TensorProto.DataType.Name(tensor.elem_type).lower()} [{shape}]")
    return lines


def _network(model: Model) -> tuple[onnx.ModelProto, list[str]]:
    """Export the torch module under names that no column will have. Also return what its outputs are to be called."""
    module = model.to_torch()
    example = torch.zeros(2, *model.first.shape)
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
    row_axis = proto.graph.input[0].type.tensor_type.shape.dim[0]
    if not row_axis.dim_param:  # a free axis has a name, and a fixed one has only a size
        raise UserError(
            "This network's code fixes the number of rows, as len(x) does. Use x.shape[0] instead.",
            code="onnx-fixed-rows",
        )
    for node in proto.graph.node:
        node.ClearField("metadata_props")  # stack traces, with this machine's paths
    return proto, list(module(example))


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter, which warns of its own internals. A user can do nothing about those."""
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
        """Add an input [n, *shape]. `kind` is the type of its elements, such as `TensorProto.FLOAT`."""
        self.inputs.append(helper.make_tensor_value_info(name, kind, [ROWS, *shape]))
        return name

    def constant(self, values: Any, dtype: Any) -> str:
        name = f"{self.scope}/constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name

    def op(self, kind: str, *inputs: str, out: str | None = None, **attributes: Any) -> str:
        """Add a node of the ONNX operator `kind`. Its one output is named `out`, or else gets a new name."""
        name = out or f"{self.scope}/value{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def column(self, values: str) -> str:
        """Reshape values [n] to [n, 1]."""
        return self.op("Unsqueeze", values, self.constant([1], np.int64))


def encode_columns(graph: Nodes, preprocessing: Preprocessing, out: str, outputs: Collection[str]) -> None:
    """Add an input for each of a table's columns, and the nodes that encode them into the matrix `out` [n, features].

    If there are categories, also make `UNSEEN` [n]: how many of a row's categorical cells the graph does not know. A
    column that has the name of one of the `outputs` is prefixed `input.`.
    """
    conventions = Conventions(missing=preprocessing.missing, not_missing=preprocessing.not_missing)
    parts = []
    unseen = []
    for feature in preprocessing.features:
        name = f"input.{feature.column}" if feature.column in outputs else feature.column
        if isinstance(feature, Category):
            slots = _slots(graph, graph.input(name, TensorProto.STRING), feature, conventions)
            # One-hot, [n, feature.width]. An unknown cell sets none of the features.
            is_set = graph.op("Equal", graph.column(slots), graph.constant(range(feature.width), np.int64))
            parts.append(graph.op("Cast", is_set, to=TensorProto.FLOAT))
            unseen.append(graph.op("Equal", slots, graph.constant(MISSING, np.int64)))
        elif isinstance(feature, Vector):
            vectors = graph.input(name, TensorProto.FLOAT, feature.width)
            parts.append(_standardised(graph, vectors, feature.mean, feature.scale, np.float32))
        else:
            numbers = graph.column(graph.input(name, TensorProto.DOUBLE))
            parts += _number(graph, numbers, feature, conventions)
    graph.op("Concat", *parts, axis=1, out=out)
    if unseen:
        is_unseen = graph.op("Concat", *map(graph.column, unseen), axis=1)
        flags = graph.op("Cast", is_unseen, to=TensorProto.INT64)
        graph.op("ReduceSum", flags, graph.constant([1], np.int64), keepdims=0, out=UNSEEN)


def _standardised(graph: Nodes, values: str, mean: Any, scale: Any, dtype: Any) -> str:
    centred = graph.op("Sub", values, graph.constant(mean, dtype))
    return graph.op("Div", centred, graph.constant(scale, dtype))


def _number(graph: Nodes, values: str, feature: Number, conventions: Conventions) -> list[str]:
    """Encode values [n, 1] as `Number.encode` does, and return the names of the resulting blocks of features.

    The first is the standardised value [n, 1], which is 0 where it is missing. With bin edges, ramps [n, bins] follow,
    each rising from 0 to 1 across its bin. Last may come a flag [n, 1] for the missing values.
    """
    missing = graph.op("IsNaN", values)
    if feature.kind == "number":
        for code in missing_numbers(conventions):  # such as -999, which the user has declared to mean no value
            is_code = graph.op("Equal", values, graph.constant(code, np.float64))
            missing = graph.op("Or", missing, is_code)
    standard = _standardised(graph, values, feature.mean, feature.scale, np.float64)
    zero = graph.constant(0, np.float32)
    one = graph.constant(1, np.float32)
    filled = graph.op("Where", missing, zero, graph.op("Cast", standard, to=TensorProto.FLOAT))
    parts = [filled]
    if len(feature.edges) > 1:
        precise = graph.op("Cast", filled, to=TensorProto.DOUBLE)  # two edges may lie very close
        ramps = _standardised(graph, precise, feature.edges[:-1], np.diff(feature.edges), np.float64)
        parts.append(graph.op("Clip", graph.op("Cast", ramps, to=TensorProto.FLOAT), zero, one))
    if feature.flags_missing:
        parts.append(graph.op("Cast", missing, to=TensorProto.FLOAT))
    return parts


def _slots(graph: Nodes, cells: str, feature: Category, conventions: Conventions) -> str:
    """Add a look-up from a category's cells [n] to their slots [n], and return the name of those.

    A cell's slot is the position of the one-hot feature that it sets, or `MISSING` if its spelling is unknown. The
    look-up table is made by passing the usual spellings through our own reader, so that the two agree.
    """
    spellings = np.array(_usual_spellings(feature, conventions), object)
    table = Table.of_frame(pd.DataFrame({"cells": spellings}), "the spellings")
    slots = feature.read(table.read_with(**vars(conventions)), "cells")
    known = slots != MISSING
    lookup = {"keys_strings": spellings[known].tolist(), "values_int64s": slots[known].tolist()}
    return graph.op("LabelEncoder", cells, domain="ai.onnx.ml", default_int64=MISSING, **lookup)


def _usual_spellings(feature: Category, conventions: Conventions) -> list[str]:
    """List the ways in which a category's values are usually written. ONNX cannot normalise text, only look it up.

    The words for a missing value are among them: `ALWAYS` has those that mean that in any table.
    """
    words = [*feature.values, *sorted(ALWAYS), "NaN", "NaT", *conventions.missing]
    cases = [case for word in words for case in (word, word.lower(), word.upper(), word.title(), word.capitalize())]
    decomposed = [unicodedata.normalize("NFD", case) for case in cases]
    cases += [*feature.spellings, *decomposed]
    forms = ("{}", " {}", "{} ", " {} ", "{}.", " {}.", "{}.0")
    return list(dict.fromkeys(form.format(case) for case in cases for form in forms))
