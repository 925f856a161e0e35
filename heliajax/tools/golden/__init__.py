"""Reference vectors for firmware: searches for inputs, and writes them with their outputs for Python and C."""

from heliajax.tools.golden.export import export_vectors
