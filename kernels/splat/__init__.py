"""The rasterizer: one set of mathematics, under a GPU schedule and a CPU schedule."""
