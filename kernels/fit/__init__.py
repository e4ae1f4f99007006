"""The kernels of a fit: the loss, the update, and growing and pruning."""
