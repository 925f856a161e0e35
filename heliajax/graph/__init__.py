"""The graph representation of a model, with its interpreter, frontends and passes.

A model has two forms. `Graph` (`ir.py`) lists tensors and nodes as a `.tflite` file does, and is what runs and is
saved. `Value` (`value.py`) links each tensor to its operands, and is what rewrite rules match and build.
`GraphBuilder` (`builder.py`) creates every new `Graph` in the frontends and passes.
"""

from heliajax.graph.ir import Graph, Node, Signature, Tensor
