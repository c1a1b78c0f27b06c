"""Translates torch's exported program into ONNX."""

import onnx_ir as ir
import torch


def to_onnx(program: torch.export.ExportedProgram, opset: int) -> ir.Model:
    exported = torch.onnx.export(program, opset_version=opset, verbose=False)
    assert exported is not None
    return exported.model
