"""What the survey tells the guards, which keep a scene's flaws from spreading."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hsr_runtime.arrays import Array, Mask
from hsr_runtime.scene.fills import Fills

LARGEST_KEY, LARGEST_TRAINED_KEY = 6, 12
"""In deviations: the usual part of a scene's own, or those of an all-bands model's training set."""


@dataclass(frozen=True)
class Guards:
    fills: Fills
    faint: Mask
    """The bands of so few counts that rounding would lose some of their signal."""
    key_noise: float
    """The summed variance of the keys' white noise."""
    trust: float
    """The share of the detail that the scene's sampling allows, from 0 to 1."""
    largest_key: int
    """Keys are turned down where they pass this."""

    def to_arrays(self) -> dict[str, Array]:
        arrays = {name: np.asarray(value) for name, value in vars(self).items() if name != "fills"}
        return arrays | {"fill_spectra": self.fills.spectra, "stuck": self.fills.stuck}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "Guards":
        numbers = float(arrays["key_noise"]), float(arrays["trust"]), int(arrays["largest_key"])
        return cls(Fills(arrays["fill_spectra"], arrays["stuck"]), arrays["faint"], *numbers)

    @classmethod
    def unmeasured(cls, bands: int) -> "Guards":
        """For a survey of format 1: the guards that need no survey still work."""
        return cls(Fills.none(bands), np.zeros(bands, bool), 0.0, 1.0, LARGEST_TRAINED_KEY)
