"""The order of the steps, one module or package per command."""
