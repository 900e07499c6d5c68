"""Fill values that a file does not declare: a swath's border, a dead column, a blanked cloud.

A fill repeats one value exactly, and ends abruptly. A real flat area has a sensor's blur at its
edge, so there the first step is no larger than the next.
"""

from dataclasses import dataclass

import numpy as np

from hsr_runtime.arrays import Array, Floats, Mask
from hsr_runtime.scene.statistics import band_runs, quantiles, spread_evenly

MOST_SPECTRA = 4
PROBED_BANDS = 6
FEWEST_EDGES = 12
"""Those of a square of nine pixels. A step ten times as high as it need be counts thrice."""
ABRUPT_SHARE = 0.6
"""Of the steps out of a fill."""
ABRUPT_IN_ALL, ABRUPT_IN_ONE = 2.0, 6.0
"""How many times the steps beside it an abrupt one is. One band may repeat by chance."""
MOST_EDGES = 256
"""How many of each band's are looked at."""


def _have(pixels: Floats, spectrum: Floats) -> Mask:
    """Whether each of (bands, ...) has this spectrum, in the bands where neither is missing."""
    return np.asarray(~(np.abs(pixels.T - spectrum).T > 0).any(axis=0))


@dataclass(frozen=True)
class Fills:
    """As decoded, with NaN for a band that has no part in one."""

    spectra: Floats
    """(count, bands): a pixel that has one of these throughout is a fill."""
    stuck: Floats
    """(bands): this value is a fill in its band alone, wherever it repeats."""

    @classmethod
    def none(cls, bands: int) -> "Fills":
        return cls(np.zeros((0, bands), np.float32), np.full(bands, np.nan, np.float32))

    def __bool__(self) -> bool:
        return bool(len(self.spectra)) or not np.isnan(self.stuck).all()

    def matches(self, values: Floats) -> Mask:
        """Where bands x rows x columns have a fill's value, even if only by chance."""
        found = values == self.stuck[:, None, None]
        for spectrum in self.spectra:
            found |= _have(values, spectrum)
        return np.asarray(found)

    def describe(self, zero: Array) -> str:
        """In stored values; empty if there are none."""
        names = []
        for spectrum in self.spectra + zero:
            least, most = np.nanmin(spectrum), np.nanmax(spectrum)
            names.append(f"{least:g}" if least == most else f"{least:g} to {most:g} by band")
        if (bands := np.flatnonzero(~np.isnan(self.stuck))).size:
            more = f" and {len(bands) - 1} more" if len(bands) > 1 else ""
            names.append(f"{(self.stuck + zero)[bands[0]]:g} in band {bands[0] + 1}{more}")
        return "; ".join(names)


def _rims(rows: Floats, width: int) -> Mask:
    """The pixels of flattened bands that equal two or three of their four neighbours."""
    across, down = rows[:, 1:] == rows[:, :-1], rows[:, width:] == rows[:, :-width]
    equal = np.zeros(rows.shape, np.uint8)
    for step, same in (1, across.view(np.uint8)), (width, down.view(np.uint8)):
        equal[:, step:] += same
        equal[:, :-step] += same
    return np.asarray(equal >> 1 == 1)


def _abrupt_values(patches: Floats, jump: float) -> tuple[Array, Floats, list[Array]]:
    """Bands, values that are fills in them, and places that have each; the clearest first."""
    _, _, height, width = patches.shape
    rows = patches.reshape(len(patches), -1)
    found = []
    for run in band_runs(patches):
        rims = _rims(rows[run], width)
        for band in np.flatnonzero(rims.any(axis=1)):
            places = spread_evenly(np.flatnonzero(rims[band]), MOST_EDGES)
            if len(places) >= 3:
                found.append((np.full(len(places), run.start + band), places))
    if not found:
        return np.zeros(0, int), np.zeros(0, np.float32), []
    bands, places = map(np.concatenate, zip(*found, strict=True))
    values = rows[bands, places]

    some = spread_evenly(np.arange(rows.shape[1] - 1), MOST_EDGES)
    steps = np.abs(rows[:, some + 1] - rows[:, some])
    usual = np.nan_to_num(quantiles(np.where(steps > 0, steps, np.float32(np.nan)), 0.5))[bands]
    row, column = places // width % height, places % width
    votes = np.zeros((3, len(places)))
    ways = (-width, row), (width, height - 1 - row), (-1, column), (1, width - 1 - column)
    for step, room in ways:
        near, far = (rows[bands, places + step * distance * (room > 1)] for distance in (1, 2))
        is_edge = (np.abs(near - values) > 0) & (np.abs(far - values) > 0)
        votes[0] += is_edge
        beside = np.maximum(np.abs(far - near), usual)
        votes[1] += is_edge & (np.abs(near - values) > jump * beside)
        votes[2] += is_edge & (np.abs(near - values) > 10 * jump * beside)

    names = bands << 32 | (values + 0).view(np.uint32)  # adding 0 turns -0 into 0
    _, first, group = np.unique(names, return_index=True, return_inverse=True)
    edges, abrupt, wild = (np.bincount(group, each) for each in votes)
    fills = np.flatnonzero((abrupt + 2 * wild >= FEWEST_EDGES) & (abrupt >= ABRUPT_SHARE * edges))
    fills = fills[np.argsort(-abrupt[fills], kind="stable")][: MOST_SPECTRA * len(patches)]
    return bands[first[fills]], values[first[fills]], [places[group == fill] for fill in fills]


def take_fills(patches: Floats) -> Fills:
    """Find the fills of patches (bands, count, h, w), and put NaN in their place."""
    rows = patches.reshape(len(patches), -1)
    spectra: list[Array] = []
    probed = np.unique(np.linspace(0, len(patches) - 1, PROBED_BANDS + 2).round().astype(int))
    bands, _, places = _abrupt_values(patches[probed], ABRUPT_IN_ALL)
    for band, some in zip(probed[bands], places, strict=True):
        pixels = rows[:, some]
        spectrum = quantiles(pixels, 0.5)
        is_shared = _have(pixels, spectrum).mean() > 0.5
        if is_shared and not np.isnan(spectrum[band]) and len(spectra) < MOST_SPECTRA:
            spectra.append(spectrum)
            alike = np.flatnonzero(rows[band] == spectrum[band])
            rows[:, alike[_have(rows.take(alike, axis=1), spectrum)]] = np.nan
    stuck = np.full(len(patches), np.nan, np.float32)
    bands, values, _ = _abrupt_values(patches, ABRUPT_IN_ONE)
    for band, value in zip(bands[::-1], values[::-1], strict=True):
        stuck[band] = value
        rows[band, rows[band] == value] = np.nan
    return Fills(np.array(spectra, np.float32).reshape(-1, len(patches)), stuck)
