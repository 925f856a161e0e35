"""Reads the tensors that a board dumped: NumPy files, raw memory, serial logs and CSV."""

from heliajax.formats.dumps.names import Names
from heliajax.formats.dumps.reader import Dump, Sources, read_dump, read_inputs
