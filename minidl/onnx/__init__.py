"""Models out to ONNX files, and in from them. Needs the `onnx` extra."""

from minidl._optional import require

require("onnx", "onnx")

from minidl.onnx.exporting import export  # noqa: E402
from minidl.onnx.loading import Model, load  # noqa: E402

__all__ = ["Model", "export", "load"]
