"""Orbiting a scene in the browser, drawn by this rasterizer. It needs the `viewer` extra."""

from rlx_splat.viewer.viewer import Viewer

__all__ = ["Viewer"]
