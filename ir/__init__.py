"""The tensor IR: graphs, shapes, ops, autodiff and passes. NumPy only."""
