"""ONNX in and out; JAX and Flax in. Import the module that you need: none is loaded here."""
