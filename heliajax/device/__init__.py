"""What the device library does with a graph: kernel dispatch, costs, defects and their repair."""
