"""A scene's constants, where a processor can read them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hsr_runtime.kernels.pixels import deblur, fills, gains, prepare
from hsr_runtime.kernels.pixels.launch import Processor
from hsr_runtime.kernels.tensor import Tensor
from hsr_runtime.resample import shrinking_taps
from hsr_runtime.scene.tiles import TileSettings


class GuardTables(NamedTuple):
    fills: fills.FillTables
    gains: gains.GainTables
    largest_key: int
    ceilings: Tensor | None
    """The greatest value of each band that an integer result holds."""


class Tables(NamedTuple):
    keys: prepare.KeyTables
    mix: Tensor
    zero: Tensor
    pedestal: Tensor | None
    faint: Tensor | None
    marks: Tensor | None
    scale: int
    shrinking: Tensor
    guards: GuardTables | None
    deblurring: deblur.DeblurTables | None

    @classmethod
    def of(cls, processor: Processor, settings: TileSettings, scale: int) -> "Tables":
        def put(name: str, table: ArrayLike) -> Tensor:
            return processor.put(name, np.ascontiguousarray(table, np.float32))

        survey, marks, guard_tables = settings.survey, settings.encoding.marks, None
        bands, guards = survey.bands, survey.guards
        dtype, zero = settings.encoding.dtype, settings.decoding.zero
        if guards is not None:
            spectra, stuck = guards.fills.spectra, put("stuck", guards.fills.stuck)
            units = 1 / np.where(bands.spread > 1e-37, bands.spread, np.inf)
            guard_tables = GuardTables(
                fills.FillTables(put("fill spectra", spectra) if len(spectra) else None, stuck),
                gains.GainTables(
                    put("units", units),
                    put("key noise", [guards.key_noise]),
                    put("trust", [guards.trust]),
                ),
                guards.largest_key,
                None if dtype.kind == "f" else put("ceilings", np.iinfo(dtype).max - zero),
            )
        keys = (put(name, getattr(bands, name)) for name in ("mean", "low", "high", "to_keys"))
        return cls(
            prepare.KeyTables(*keys),
            put("mix", bands.mix),
            processor.put("result's zero", zero),
            None if survey.pedestal is None else put("pedestal", survey.pedestal),
            None if (faint := settings.faint_bands) is None else put("faint", faint),
            None if marks is None else processor.put("marks", marks),
            scale,
            put("shrinking", shrinking_taps(scale, *settings.trained_blur)),
            guard_tables,
            survey.correction.put(processor) if survey.correction else None,
        )
