"""The steps round the network in plain NumPy, on a whole scene, to hold the kernels to."""

from itertools import product

import numpy as np
from scipy.ndimage import convolve, maximum_filter, minimum_filter, uniform_filter

from hsr_runtime.kernels.pixels import balance, deblur, gains, stencils
from hsr_runtime.resample import enlarge, enlarging_taps, shrink
from hsr_runtime.scene.nodata import FILL_REACH, SIDE_WEIGHT
from real_scenes import blocks


def _box(planes, side=3):
    return uniform_filter(planes, (1, side, side))


def _filtered(planes, down, across):
    return convolve(planes, np.outer(down, across)[None])


def _fine(planes):
    """Zero where all nine are equal, as in the kernels."""
    return np.where(_range(planes) > 0, planes - _box(planes), 0)


def _range(planes):
    return maximum_filter(planes, (1, 3, 3)) - minimum_filter(planes, (1, 3, 3))


def _share(numerator, denominator):
    with np.errstate(all="ignore"):
        return np.nan_to_num(numerator / denominator).clip(0, 1)


def _fills(values, survey):
    if survey.guards is None:
        return np.zeros(values.shape, bool)
    (count, height, width), fills, bands = values.shape, survey.guards.fills, survey.bands
    beside = np.pad(values, [(0, 0), (1, 1), (1, 1)], constant_values=np.nan)
    steps = product(range(3), repeat=2)
    repeats = sum(beside[:, y : y + height, x : x + width] == values for y, x in steps) - 1
    for band, step in product(range(count), (-1, 1)):
        other = band + step if 0 <= band + step < count else band - 2 * step
        repeats[band] += 0 <= other < count and values[other] == values[band]
    is_wild = (bands.low > values.T).T | (bands.high < values.T).T
    found = (fills.stuck == values.T).T & (repeats > 0) | is_wild & (repeats > 1)
    for spectrum in fills.spectra:
        found |= ~(np.abs(values.T - spectrum).T > 0).any(axis=0)
    return found & ~np.isnan(values)


def _deblurred_across(sharp, values, gaps, weights, units):
    def padded(planes, *widths, **how):
        return np.pad(planes, [(0, 0), (0, 0), widths], **how)

    steps, width = np.diff(padded(sharp, 2, 3, mode="symmetric")), values.shape[2]
    step = {far: steps[..., far + 2 : far + 2 + width] for far in range(-2, 3)}
    flows = sum(weights[:, abs(far), None, None] * each for far, each in step.items())
    most = deblur.STEEPEST * (abs(step[0]) + np.minimum(abs(step[-1]), abs(step[1])))
    flows = flows.clip(-most, most) * ~(gaps | padded(gaps[..., 1:], 0, 1, constant_values=True))
    energy = _box(np.square(flows * units[:, None, None]))
    share, back = _share(energy - 1, np.abs(energy)), _share(deblur.CALMING, -weights[:, :1, None])
    flows = padded(flows * (share - (1 - share) * back), 1, 0)
    darkest = minimum_filter(values, (1, 1, 3))
    owed = np.maximum(flows[..., :-1], 0) - np.minimum(flows[..., 1:], 0)
    paid = padded(_share(values - darkest + np.abs(darkest) / 2, owed), 1, 1)
    afforded = flows * np.where(flows > 0, paid[..., 1:], paid[..., :-1])
    return sharp + np.diff(flows), values + np.diff(afforded)


def decoded(stored, settings):
    """Filled values from physical zero, deblurred freely and above a floor; the gaps; the fills."""
    data, decoding = np.ma.getdata(stored), settings.decoding
    missing = np.ma.getmaskarray(stored) | ~(np.abs(data.astype(float)) <= 1e36)
    if decoding.nodata is not None:
        missing |= data == data.dtype.type(decoding.nodata)
    values = np.where(missing, np.nan, data - decoding.zero[:, None, None])
    values[is_fill := _fills(values, settings.survey)] = np.nan
    side = SIDE_WEIGHT if settings.survey.guards else 1
    weights = [1, side, 1], [side, 0, side], [1, side, 1]
    for _ in range(FILL_REACH):
        known = ~np.isnan(values)
        total, count = (
            convolve(planes, np.array([weights]), mode="constant")
            for planes in (np.nan_to_num(values), known.astype(float))
        )
        values = np.where(known, values, total / np.where(count, count, np.nan))
    mean = settings.survey.bands.mean[:, None, None]
    sharp = values = np.where(np.isnan(values), mean, values)
    if correction := settings.survey.correction:
        gaps = missing | is_fill
        for weights, units in zip(correction.weights, correction.units, strict=True):
            sharp, values, gaps = (each.swapaxes(1, 2) for each in (sharp, values, gaps))
            sharp, values = _deblurred_across(sharp, values, gaps, weights, units)
    return sharp, values, missing, is_fill


def _keys_and_levels(values, survey):
    bands = survey.bands
    mean, low, high = (each[:, None, None] for each in (bands.mean, bands.low, bands.high))
    limited, middle = values.clip(low, high), (low + high) / 2
    with np.errstate(all="ignore"):
        faded = middle + (limited - middle) ** 2 / (values - middle)
    keys = np.tensordot(bands.to_keys, np.where(limited == values, values, faded) - mean, 1)
    if survey.guards is None:
        return keys, np.ones(keys.shape)
    mirrored = np.pad(np.abs(keys), [(0, 0), (6, 6), (6, 6)], "symmetric")
    peaks = maximum_filter(mirrored, (1, 9, 9)) / survey.guards.largest_key
    return keys, _box(np.maximum(peaks, 1), 5)[:, 6:-6, 6:-6]


def keys_of(stored, settings):
    return np.divide(*_keys_and_levels(decoded(stored, settings)[0], settings.survey))


def _crossed(planes):
    """(height, width, planes, 5)"""
    _, height, width = planes.shape
    wide = np.pad(planes, [(0, 0), (1, 1), (1, 1)], "symmetric")
    return np.transpose(
        [wide[:, 1 + y :, 1 + x :][:, :height, :width] for y, x in stencils.CROSS], (2, 3, 1, 0)
    )


def _stencilled(detail, keys, levels):
    """The part of each key's detail that the fine structure nearby can make."""
    (count, height, width), scale = keys.shape, detail.shape[1] // keys.shape[1]
    fine = _crossed(_fine(keys))
    seen = fine / levels.transpose(1, 2, 0)[..., None]
    ridge = stencils.RIDGE * np.square(seen).sum(axis=(2, 3), keepdims=True) + 1e-20
    weights = np.linalg.solve(seen.swapaxes(2, 3) @ seen + ridge * np.eye(5), seen.swapaxes(2, 3))
    cells = detail.reshape(count, height, scale, width, scale)
    return np.einsum("hwjk,khywx->jhywx", fine @ weights, cells).reshape(detail.shape)


def _gains(values, keys, levels, survey):
    def energy(planes, side):
        return _box(np.square(planes).sum(axis=0, keepdims=True), side)

    guards, contrast = survey.guards, energy(_fine(keys), 5)
    blank = gains.QUIETEST**2 * energy(levels, 1) + gains.NOISE_MARGIN * guards.key_noise
    chequer = energy(_filtered(keys, [1, -2, 1], [1, -2, 1]) / 6, 7)
    slope = sum(energy(_filtered(keys, *x) / 2, 7) for x in ([[1], [1, 0, -1]], [[1, 0, -1], [1]]))
    real, noise = gains.WHITENESS
    fade = _share(contrast - blank, contrast) * _share(
        noise * slope - chequer, (noise - real) * slope
    )
    own, predicted = _fine(values), np.tensordot(survey.bands.mix, _fine(keys), 1)
    xx, xy, yy = (
        _filtered(product, [1] * 3, [1] * 3) for product in (own**2, own * predicted, predicted**2)
    )
    return guards.trust * fade * _share(gains.SLACK * xy * np.abs(xy), yy * np.maximum(xx, yy))


def _balanced_means(values, linear, floor, ceiling, is_valid):
    scale = linear.shape[1] // values.shape[1]
    means, borrowed = (shrink(x, scale, "area") for x in (linear, linear - enlarge(values, scale)))
    means -= np.maximum(borrowed - balance.MOST_BORROWED * (_box(values) - floor), 0)
    kept = balance.KEPT * np.maximum(shrink(enlarge(values, scale), scale, "area") - values, 0)
    means = np.maximum(means, values + kept - balance.MOST_LENT * (values - floor))
    means, taps = np.minimum(means, ceiling), enlarging_taps(scale).mean(axis=0)
    taken, given = (_filtered(planes, taps, taps) for planes in (values * is_valid, 1.0 * is_valid))
    debts = (means - values - (taken - values * given)) * is_valid
    room = np.minimum(means - floor, ceiling - means).clip(0)
    wealth = np.minimum(_range(values) + np.abs(debts), room) * is_valid
    payers = _filtered(wealth, [1] * 3, [1] * 3)
    return means - wealth * _filtered(
        debts / np.where(payers > 0, payers, np.inf), [1] * 3, [1] * 3
    )


def _settled(result, means, floor, ceiling):
    """Each block moved toward its floor or its ceiling until it has this mean."""
    scale = result.shape[1] // means.shape[1]
    result = result.clip(blocks(floor, scale), ceiling)
    before = shrink(result, scale, "area")
    bound = np.where(means < before, floor, ceiling)
    scaled = blocks(_share(means - before, bound - before), scale) * (blocks(bound, scale) - result)
    top = result.reshape(len(means), -1, scale, means.shape[2], scale).max(axis=(2, 4))
    has_room = (means >= before) & (top + means - before <= ceiling)
    return result + np.where(blocks(has_room, scale), blocks(means - before, scale), scaled)


def result_of(stored, detail, settings):
    """In stored units and float64, neither rounded nor saturated, with NaN where it is missing."""
    (sharp, values, missing, is_fill), survey = decoded(stored, settings), settings.survey
    scale, zero = detail.shape[1] // stored.shape[1], settings.decoding.zero[:, None, None]
    keys, levels = _keys_and_levels(sharp, survey)
    if survey.guards:
        detail = _stencilled(detail, keys, levels)
    added = np.tensordot(survey.bands.mix, detail, 1)
    if survey.guards:
        added *= blocks(_gains(sharp, keys, levels, survey), scale)
    darkest = minimum_filter(values, (1, 3, 3))
    floor = darkest - np.abs(darkest) / 2
    linear = enlarge(sharp, scale) + added
    if settings.back_project:
        step = sharp - shrink(
            np.maximum(linear, blocks(floor, scale)), scale, *settings.trained_blur
        )
        linear += enlarge(np.where(sharp < 0, step, np.maximum(step, -sharp / 2)), scale)
    result = np.maximum(linear, blocks(floor, scale))
    if survey.guards or settings.conserve:
        means, dtype = values, settings.encoding.dtype
        least, most = (
            (-1e15, 1e15) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        )
        if not settings.conserve:
            means = _balanced_means(values, linear, floor, most - zero, ~missing & ~is_fill)
        result = _settled(linear, means, np.maximum(floor, least - zero), most - zero)
    result = np.where(blocks(is_fill, scale), blocks(np.ma.getdata(stored), scale), result + zero)
    return np.where(blocks(missing, scale), np.nan, result)
