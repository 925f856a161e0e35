"""Reads an ONNX file as a JAX function. Importing a module of this package needs the `onnx` extra."""
