"""The CPU back end: vector kernels, written in Python and compiled for the host through llvmlite."""
