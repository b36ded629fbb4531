"""ONNX in both directions: the export of a model, and the translation of another program's graph into our layers."""

from netapix.errors import missing_extra

try:
    import onnx  # noqa: F401
except ImportError:
    raise missing_extra("Reading or writing ONNX", "onnx", "onnx") from None
