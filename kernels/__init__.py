"""Taichi kernels, their launchers, devices and buffers. Knows nothing of graphs."""
