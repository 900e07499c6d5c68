"""Rewrites that keep a graph's function and make it faster. docs/rewrites.md has their gains."""

import sys

import onnx
import onnx_ir as ir
from onnxscript.optimizer import fold_constants

from hsr_export.rewrites.editing import rewrite, to_proto
from hsr_export.rewrites.folds import FOLDS


def simplify(graph: onnx.ModelProto) -> onnx.ModelProto:
    """The portable graph: rewrites that help on every backend."""
    model = ir.from_proto(graph)
    # Tracing leaves a kernel that is computed from large weights unfolded.
    fold_constants(model, input_size_limit=sys.maxsize)
    rewrite(model, FOLDS)
    return to_proto(model)
