"""Tensor kernels, made to order from loop nests.

`terms` and `stage` say what to compute, `schedule` chooses how, and `kernel` has Taichi compile
many stages into one launch. The schedules are in `loops`, `tiles` and `blas`.
"""
