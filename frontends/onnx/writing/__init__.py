"""From the IR to ONNX."""
