"""ONNX in both directions: a model's export, and another program's graph as our layers."""
