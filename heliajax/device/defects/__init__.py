"""The defects of the device library: the trigger of each, and the rewrite that avoids it."""

from heliajax.device.defects.node_view import NodeView
from heliajax.device.defects.search import Finding, find_defects
from heliajax.device.defects.table import DEFECTS, Defect
