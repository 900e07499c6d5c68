"""From a portable graph to a program for the CPU's kernels. docs/kernels.md has the whole way."""

from functools import partial

import onnx
import onnx_ir as ir

from hsr_export.lowering.preparation import BEFORE_SHAPES, WITH_SHAPES
from hsr_export.lowering.scheduling import Schedule
from hsr_export.lowering.shapes import observe_shapes
from hsr_export.rewrites.editing import rewrite


def lower(graph: onnx.ModelProto) -> bytes:
    model = ir.from_proto(graph)
    rewrite(model, BEFORE_SHAPES)
    shapes = observe_shapes(model)
    rewrite(model, [partial(rule, shapes) for rule in WITH_SHAPES])
    return Schedule(model, shapes).program().to_bytes()
