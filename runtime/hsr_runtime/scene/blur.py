"""Which blur a scene has: the one that is given, or the one that its sensor is known for."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from hsr_runtime.arrays import Array
from hsr_runtime.cubes import Cube
from hsr_runtime.cubes.sensors import SENSORS, Optics, Sensor, sensor_named
from hsr_runtime.errors import InputError
from hsr_runtime.model.spec import ModelSpec
from hsr_runtime.windows import Window

logger = logging.getLogger(__name__)

SIGMAS, MTFS = (0.1, 1.0), (0.01, 0.9)
SAME_SIZE = 0.15
"""How far a pixel's size may be from the sensor's own, as a share of it."""
SAME_BAND = 12
"""Nanometres between a band and its namesake on another satellite of the series."""
_DECLINED = "%s is not corrected for %s's blur, as %s: give --mtf or --sigma if you know it"
_METRES_PER_DEGREE = 111_200


class BlurChoice(TypedDict, total=False):
    """At most one of these. A pair of numbers is (down the rows, across the columns)."""

    sigma: float | Sequence[float] | None
    """The Gaussian blur to undo, in input pixels."""
    mtf: float | Sequence[float] | None
    """The sensor's modulation transfer function at the Nyquist frequency."""
    sensor: str | None
    """A sensor to take the MTF of, in place of the product's own; or "none" for no correction."""


@dataclass(frozen=True, eq=False)
class Blur:
    sigmas: Array
    """(axis, band), in input pixels. 0 stands for the blur that the model was trained on."""
    assumption: str = ""
    """What to tell the user, if it comes from the table of sensors."""

    def __str__(self) -> str:
        axes = (_span(axis[axis > 0]) for axis in self.sigmas)
        return "sigma " + " by ".join(dict.fromkeys(axes))


def _short(name: str) -> str:
    """A product's full name, inside its archive, would fill several lines."""
    return name.rstrip("/").rpartition("/")[2]


def _span(values: Array) -> str:
    return " to ".join(dict.fromkeys(f"{value:.2f}" for value in (values.min(), values.max())))


def sigma_to_undo(mtf: Array, scale: int) -> Array:
    """A finer image from the same kind of sensor has a blur of its own, which is left in."""
    return np.asarray(np.sqrt(2 * np.log(1 / mtf) * (1 - scale**-2)) / math.pi)


def _per_axis(name: str, given: float | Sequence[float], limits: tuple[float, float]) -> Array:
    try:
        values = np.broadcast_to(np.asarray(given, float), 2)
    except (TypeError, ValueError):
        values = np.full(2, np.nan)
    if not ((limits[0] <= values) & (values <= limits[1])).all():
        raise InputError(
            f"{name} must be one number from {limits[0]:g} to {limits[1]:g}, or one for each axis, "
            f"not {given!r}"
        )
    return values[:, None]


def _pixel_metres(cube: Cube) -> Array | None:
    """A pixel's two sides. On a grid in other units, they match no sensor's."""
    metadata = cube.metadata
    if metadata.transform:
        a, b, _, d, e, _ = metadata.transform
        return np.array([math.hypot(b, e), math.hypot(a, d)])
    if not metadata.geolocation or min(cube.shape[1:]) < 2:
        return None
    row, column, *_ = cube.extent.middle(2)
    latitude, longitude = metadata.geolocation.read(Window(row, column, 2, 2))
    north, east = latitude - latitude[0, 0], (longitude - longitude[0, 0] + 180) % 360 - 180
    distances = np.hypot(north, east * np.cos(np.radians(latitude))) * _METRES_PER_DEGREE
    return np.array([distances[1, 0], distances[0, 1]])


def _optics_at(sensor: Sensor, nanometres: float) -> Optics:
    """A band that is not known gets the sharpest."""
    for optics in sensor.optics:
        if any(abs(centre - nanometres) <= SAME_BAND for centre in optics.nanometres):
            return optics
    return max(sensor.optics, key=lambda optics: optics.mtf)


def _of_sensor(sensor: Sensor, cube: Cube, *, is_named: bool) -> Array | str:
    """Each band's MTF, which is 1 for a resampled one; or why the sensor's does not hold."""
    metadata = cube.metadata
    if "hsr_model" in (metadata.tags or {}):
        return "it is upscaled already"
    if not sensor.optics:
        return "no MTF is on record for that sensor"
    centres = metadata.nanometres or [math.nan] * cube.shape[0]
    mtf, metres = np.array([_optics_at(sensor, centre)[:2] for centre in centres]).T
    if (sides := _pixel_metres(cube)) is None:
        is_native = is_named or metadata.rpcs
        return (
            np.asarray(mtf) if is_native else "nothing shows that it has that sensor's own pixels"
        )
    if not metadata.nanometres:
        # These may be any of the sensor's bands, so any of its grids will do.
        metres[:] = min((each.metres for each in sensor.optics), key=lambda x: abs(x - sides[0]))
    is_own = (np.abs(sides[:, None] / metres - 1) <= SAME_SIZE).all(axis=0)
    return np.where(is_own, mtf, 1) if is_own.any() else "it was resampled to another pixel size"


def _assumed(sensor: Sensor, cube: Cube, scale: int, *, is_named: bool) -> Blur | None:
    if isinstance(mtf := _of_sensor(sensor, cube, is_named=is_named), str):
        logger.log(
            logging.WARNING if is_named else logging.INFO,
            _DECLINED,
            *(_short(cube.name), sensor.name, mtf),
        )
        return None
    blur, own = Blur(np.tile(sigma_to_undo(mtf, scale), (2, 1))), mtf[mtf < 1]
    part = "" if len(own) == len(mtf) else f" in the {len(own)} bands that were not resampled"
    assumption = f"assuming {sensor.name}'s MTF of {_span(own)}, so undoing a blur of {blur}{part}"
    return Blur(blur.sigmas, assumption)


def is_confirmed(assumption: str, name: str, repeats: bool, trust: float) -> bool:
    """Whether the scene's sample allows a blur from the table. Either way, it says so."""
    doubt = None
    if repeats:
        doubt = "it was warped by nearest neighbour"
    elif trust < 0.5:
        doubt = "it looks sharper or noisier than that allows"
    if doubt:
        logger.info(_DECLINED, _short(name), "its sensor", doubt)
    else:
        logger.info("%s: %s; --sensor none turns that off", _short(name), assumption)
    return doubt is None


def given_blur_option(choice: BlurChoice) -> str | None:
    given = [name for name in BlurChoice.__annotations__ if choice.get(name) is not None]
    if len(given) > 1:
        raise InputError(f"{given[0]} and {given[1]} both say what the blur is: give only one")
    return next(iter(given), None)


def choose_blur(cube: Cube, spec: ModelSpec, choice: BlurChoice, *, assume: bool) -> Blur | None:
    """None if it is taken to be the model's own. With `assume`, a product's sensor counts."""
    given_blur_option(choice)
    bands = np.ones(cube.shape[0])
    if (sigma := choice.get("sigma")) is not None:
        return Blur(_per_axis("sigma", sigma, SIGMAS) * bands)
    if (mtf := choice.get("mtf")) is not None:
        return Blur(sigma_to_undo(_per_axis("mtf", mtf, MTFS), spec.scale) * bands)
    if (name := choice.get("sensor")) is None:
        # A model that was trained on a Gaussian was given its sensor's, which beats our table.
        # A bundle of format 1 does not say whether it was.
        is_tuned = spec.blur[0] == "gaussian" or spec.format_version == 1
        if not assume or is_tuned or cube.metadata.sensor not in SENSORS:
            return None
        return _assumed(SENSORS[cube.metadata.sensor], cube, spec.scale, is_named=False)
    if str(name).lower() == "none":
        return None
    if (found := sensor_named(str(name))) is None:
        known = ", ".join(sensor.name for sensor in SENSORS.values() if sensor.optics)
        raise InputError(f"no sensor is called {name!r}: use {known} or none, or give its MTF")
    return _assumed(SENSORS[found], cube, spec.scale, is_named=True)
