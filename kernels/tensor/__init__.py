"""Tensor kernels, made to order from loop nests.

`terms` and `stage` say what to compute, `schedule` chooses how, and `kernel` has Taichi compile
many stages into one launch. Only the modules that `kernel` uses import Taichi.
"""
