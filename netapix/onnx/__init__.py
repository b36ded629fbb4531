"""ONNX in both directions: the export of a model, and the translation of another program's graph into our layers."""
