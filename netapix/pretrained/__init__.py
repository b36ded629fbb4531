"""Pretrained networks as our own layers: from Hugging Face, from a folder, from ONNX or from an `.npw`."""
