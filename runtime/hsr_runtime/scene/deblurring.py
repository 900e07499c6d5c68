"""The filter that turns a scene's blur into the model's, damped by the scene's noise."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from hsr_runtime.arrays import Array, Floats, Mask
from hsr_runtime.kernels.tensor import Tensor
from hsr_runtime.model.spec import ModelSpec
from hsr_runtime.resample import shrinking_taps

if TYPE_CHECKING:  # LLVM loads only once there are pixels to work on.
    from hsr_runtime.kernels.pixels.deblur import DeblurTables
    from hsr_runtime.kernels.pixels.launch import Processor

FINE_BLUR = 0.45
"""The sigma of a finer image's own blur, in its own pixels."""
NOISE_MARGIN = 2.5
"""Correction begins where its energy is this many times what noise alone would give it."""
_FREQUENCIES = 32
"""Up to Nyquist."""


def fit_weights(sigma: float, spec: ModelSpec, noise_shares: Array) -> Array:
    """(bands, RADIUS): the least-squares filter for a 1/f^2 scene, aliases included.

    `noise_shares` is each band's variance of noise over its mean squared step between pixels.
    A flow's weights are for the step at its own place, and for the pairs of steps beyond.
    """
    from hsr_runtime.kernels.pixels.deblur import RADIUS

    scale = spec.scale
    cycles = (np.arange(_FREQUENCIES * scale) + 0.5) / (2 * _FREQUENCIES)
    taps = np.array([shrinking_taps(scale, "gaussian", sigma), shrinking_taps(scale, *spec.blur)])
    places = (np.arange(taps.shape[1]) - (taps.shape[1] - 1) / 2) / scale
    given, wanted = taps @ np.cos(2 * np.pi * np.outer(places, cycles))
    power = np.exp(-np.square(2 * np.pi * cycles * FINE_BLUR / scale)) / cycles**2
    # Each pair of taps takes its weight from the middle one, so that flat ground keeps its value.
    pairs = 2 * np.cos(2 * np.pi * np.outer(np.arange(1, RADIUS + 1), cycles)) - 2
    power /= -(power * given**2) @ pairs[0]
    gram, cross = (pairs * power * given**2) @ pairs.T, pairs @ (power * given * (wanted - given))
    noise = pairs[:, :_FREQUENCIES] @ pairs[:, :_FREQUENCIES].T / _FREQUENCIES
    damped = gram + noise_shares[:, None, None] * noise
    outer_taps = np.linalg.solve(damped, cross[None, :, None])[..., 0]
    return np.cumsum(outer_taps[:, ::-1], axis=1)[:, ::-1]


@dataclass(frozen=True)
class Correction:
    """Each array starts (axis, band), and the first axis is down the rows."""

    sigmas: Array
    """The blur that is undone, or 0 for a band that is left alone."""
    weights: Floats
    units: Floats
    """One over the strength of flow at which correction begins."""

    @classmethod
    def fit(cls, sigmas: Array, spec: ModelSpec, noise: Array, steps: Array) -> "Correction":
        """`noise` and `steps` are what `measure_roughness` gives."""
        from hsr_runtime.kernels.pixels.deblur import RADIUS

        shares = np.square(np.divide(noise, steps, out=np.zeros(noise.shape), where=steps > 0))
        weights = np.zeros((*sigmas.shape, RADIUS))
        for sigma in np.unique(sigmas[sigmas > 0]):
            weights[sigmas == sigma] = fit_weights(sigma, spec, shares[sigmas == sigma])
        # A flow is an odd filter of the pixels, whose taps are the steps between its weights.
        passed = 2 * np.square(np.diff(weights, append=0)).sum(axis=-1)
        units = 1 / np.maximum(noise * np.sqrt(NOISE_MARGIN * passed), 1e-38)
        return cls(sigmas, weights.astype(np.float32), units.astype(np.float32))

    def put(self, processor: "Processor", copies: int = 1) -> "DeblurTables":
        from hsr_runtime.kernels.pixels.deblur import DeblurTables

        return DeblurTables(
            processor.put("deblurring weights", self.weights.repeat(copies, axis=1)),
            processor.put("deblurring units", self.units.repeat(copies, axis=1)),
        )

    def applied(self, filled: Floats, missing: Mask, pedestal: Array | None) -> Floats:
        """Patches (bands, count, h, w) as the tile step would correct them."""
        from hsr_runtime.kernels.pixels.copying import bordered
        from hsr_runtime.kernels.pixels.deblur import RADIUS, deblur
        from hsr_runtime.kernels.pixels.host import Host

        host, (bands, count, *size) = Host(), filled.shape
        shape = bands * count, *size
        values = bordered(host, "values", shape, RADIUS)
        depth = bordered(host, "depth", shape, 1, np.uint8)
        values.on_host()[...], depth.on_host()[...] = filled.reshape(shape), missing.reshape(shape)
        levels = None if pedestal is None else Tensor.of(pedestal.astype("f4").repeat(count))
        result = deblur(host, values, depth, self.put(host, count), levels).sharp.on_host()
        return np.ascontiguousarray(result).reshape(filled.shape)

    def to_arrays(self) -> dict[str, Array]:
        return {f"blur_{name}": array for name, array in vars(self).items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "Correction | None":
        if "blur_sigmas" not in arrays:
            return None
        return cls(arrays["blur_sigmas"], arrays["blur_weights"], arrays["blur_units"])
