"""Taichi kernels, their launchers, devices and buffers. Knows nothing of graphs."""

from rlx_splat.kernels import fingerprint  # noqa: F401 (it reads the sources before they load)
