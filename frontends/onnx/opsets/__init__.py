"""ONNX's opsets: their schemas, and the way between each and the IR's semantics."""
