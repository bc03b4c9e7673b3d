"""A whole model as one ONNX graph: `to_torch`, with a table's columns before it and the classes' names after it."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import torch
from onnx import TensorProto, helper

from ccl_dist.errors import UserError
from ccl_dist.export.onnx_columns import ROWS, UNSEEN, Nodes, encode_columns
from ccl_dist.stages.heads import Heads
from ccl_dist.stages.model import Model
from ccl_dist.stages.tables import TableColumns

OPSET, ML_OPSET = 18, 3
MAX_BYTES = 2_000_000_000  # protobuf's limit for one file, less room for the graph
FORMAT = 1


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
    helper.set_model_props(proto, {"ccl_dist.format": str(FORMAT)})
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
        raise UserError("An ONNX file holds 2 GB at most, and this model is larger. Use to_torch() instead.")
    try:
        with _quiet():
            program = torch.onnx.export(
                module, (example,), dynamic_shapes=({0: ROWS},), opset_version=OPSET, dynamo=True, verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().splitlines()[0][:300]
        raise UserError(f"torch cannot write this network as ONNX ({reason}). Export without --onnx.") from error
    assert program is not None
    proto = onnx.compose.add_prefix(program.model_proto, "ccl/network/")
    if not proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param:
        raise UserError("This network's code fixes the number of rows, as len(x) does. Use x.shape[0] instead.")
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
