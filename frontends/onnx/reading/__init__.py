"""From ONNX to the IR."""
