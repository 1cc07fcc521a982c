"""Converts an ONNX model, or a PyTorch module exported to ONNX, to a flat TensorFlow graph."""
