"""Runs Taichi's SPIR-V through the Vulkan driver.

Taichi's own runtime can only wait for all work to end, and a render must not: it reads the length
of its lists while later kernels run.
"""
