"""Winograd's minimal filtering: m outputs of an r-tap filter take m + r - 1 products, not m r."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from hsr_runtime.arrays import Array, Floats
from hsr_runtime.kernels.buffers import aligned
from hsr_runtime.kernels.code import Code, Variable, Vector
from hsr_runtime.kernels.compiler import Kernel, compiled
from hsr_runtime.kernels.layer import NARROWEST

POINTS = {4: (1.0,), 6: (0.65, 1 / 0.65), 8: (1.0, 0.5, 2.0), 10: (0.4, 0.8, 1.25, 2.5)}
"""For each count of products, where the polynomials are evaluated: at these and their negatives,
at zero and at infinity."""
SPREAD_BLOCK = 512


class Transforms(NamedTuple):
    """outputs = `output` @ ((`kernel` @ taps) * (`input` @ samples))

    The points come in the order zero, infinity, and then each pair of opposites.
    """

    input: Array
    kernel: Array
    output: Array

    def of_samples(self, samples: Sequence[Vector]) -> list[Vector]:
        points = [weighted_sum(zip(row, samples, strict=True)) for row in self.input[:2]]
        # Opposite points share their sums over the even samples and over the odd ones.
        for row in self.input[2::2]:
            even = weighted_sum(zip(row[::2], samples[::2], strict=True))
            factor = row[1::2][np.flatnonzero(row[1::2])[0]]
            odd = weighted_sum(zip(row[1::2] / factor, samples[1::2], strict=True))
            points += [even + odd * factor, even + odd * -factor]
        return points

    def to_outputs(self, points: Sequence[Vector]) -> list[Vector]:
        pairs = list(zip(points[2::2], points[3::2], strict=True))
        folded = [a + b for a, b in pairs], [a - b for a, b in pairs]
        return [
            weighted_sum(zip([*row[:2], *row[2::2]], [*points[:2], *folded[i % 2]], strict=True))
            for i, row in enumerate(self.output)
        ]


def weighted_sum(terms: Iterable[tuple[float, Vector]]) -> Vector:
    """A term whose weight is 1 goes first, so that each of the others is one fused operation."""
    (weight, first), *others = sorted((t for t in terms if t[0]), key=lambda term: term[0] != 1)
    return sum((vector * weight for weight, vector in others), first * weight)


@cache
def transforms(outputs: int, taps: int) -> Transforms:
    samples = outputs + taps - 1
    opposites = [sign * point for point in POINTS[samples] for sign in (1, -1)]

    def evaluation(terms: int) -> Array:
        powers = np.power.outer(opposites, np.arange(terms))
        return np.vstack([np.eye(terms)[[0, -1]], powers])

    spread = np.linalg.inv(evaluation(samples)).T
    spread[np.abs(spread) < 1e-12] = 0
    # Each row's scale moves into the kernel's transform, which is done only once.
    scale = np.array([row[np.flatnonzero(row)[0]] for row in spread])
    scale[2:] = spread[2:, 2]
    return Transforms(
        (spread / scale[:, None]).round(12),
        evaluation(taps) * scale[:, None],
        evaluation(outputs).T,
    )


@dataclass(frozen=True)
class _Spread(Kernel):
    def write(self, code: Code) -> None:
        matrix, kernels, result = (code.operands.pointer_at(i) for i in range(3))
        points, taps, length = (code.sizes.int_at(i) for i in range(3))
        with (
            code.loop(code.count) as kernel,
            code.loop(length, SPREAD_BLOCK) as start,
            code.loop(points) as point,
            code.loop(length.at_most(start + SPREAD_BLOCK), NARROWEST, start) as i,
        ):
            total = Variable(code.vector([0] * NARROWEST))
            with code.loop(taps) as tap:
                weights = (kernels + ((kernel * taps + tap) * length + i)).load(NARROWEST)
                factor = (matrix + (point * taps + tap)).broadcast(NARROWEST)
                total.set(total.get() + weights * factor)
            (result + ((kernel * points + point) * length + i)).store(total.get())


def at_points(matrix: Array, kernels: Array, length: int) -> Floats:
    """`matrix` @ (any number, taps, `length`), flat. NumPy's rounding varies with its threads."""
    matrix = np.ascontiguousarray(matrix, np.float32)
    kernels = np.ascontiguousarray(kernels, np.float32).reshape(-1, matrix.shape[1], length)
    result = aligned(len(kernels) * len(matrix) * length)
    compiled(_Spread()).on_arrays([matrix, kernels, result], [*matrix.shape, length], len(kernels))
    return result
