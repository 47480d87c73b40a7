"""Choosing quantized weights: the grid, the solver, and the walk through the blocks."""
