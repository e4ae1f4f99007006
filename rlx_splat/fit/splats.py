"""The splats of a fit in progress."""

from dataclasses import dataclass

import numpy as np

from rlx_splat.kernels.fit.layout import LOGIT
from rlx_splat.scene import ArrayT, SplatArrays


@dataclass(eq=False, repr=False)
class Splats(SplatArrays[ArrayT]):
    """The six scene arrays, and the optimiser's (planes, N) notes."""

    notes: ArrayT

    def __len__(self) -> int:
        return self.positions.shape[0]  # type: ignore[attr-defined]

    def everything(self) -> tuple[ArrayT, ...]:
        return (*self.arrays(), self.notes)

    def most_opaque(self: "Splats[np.ndarray]", count: int) -> "Splats[np.ndarray]":
        """At most `count` of them, in the same order."""
        kept = np.sort(np.argsort(-self.notes[LOGIT])[:count])
        arrays = *(array[kept] for array in self.arrays()), self.notes[:, kept]
        return Splats(*arrays)
