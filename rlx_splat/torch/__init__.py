"""gsplat's `rasterization` call for PyTorch, on this package's rasterizer."""

from importlib.util import find_spec

from rlx_splat.errors import RlxError

if find_spec("torch") is None:
    raise RlxError('rlx_splat.torch needs PyTorch: pip install "rlx-splat[torch]"')

from rlx_splat.torch.call import rasterization

__all__ = ["rasterization"]
