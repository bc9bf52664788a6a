"""ONNX in and out."""

from npulab.frontends.onnx.reading.reader import from_onnx
from npulab.frontends.onnx.storage import load_binary, load_text, save_binary, save_text
from npulab.frontends.onnx.writing.writer import to_onnx

__all__ = ["from_onnx", "load_binary", "load_text", "save_binary", "save_text", "to_onnx"]
