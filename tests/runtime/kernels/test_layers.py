"""Each kernel, reached through the export's lowering, against ONNX Runtime on the same graph."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hsr_export.lowering import lower
from hsr_runtime.kernels import winograd
from hsr_runtime.kernels.buffers import Buffers, aligned
from hsr_runtime.kernels.compiler import Registers
from hsr_runtime.kernels.executable import Executable
from hsr_runtime.kernels.margins import Margins
from hsr_runtime.model.program import Program
from small_graphs import SIZES, assert_same_function, graph_of, shuffled

AVX2, AVX512 = Registers(8, 16), Registers(16, 32)
GUARD = 64


class HostileBuffers(Buffers):
    """Memory that is all NaN, so that reading a spare place shows, and so does writing past it."""

    def __init__(self):
        self.guards = []

    def take(self, floats):
        block = aligned(floats + 2 * GUARD)
        block[:] = np.nan
        for guard in block[:GUARD], block[-GUARD:]:
            guard[:] = 1e30
            self.guards.append(guard)
        return block[GUARD:-GUARD]

    def give_back(self, buffer):
        buffer[:] = np.nan


def steps_of(layers, *axes, sizes=SIZES, registers=None, limit=2e-5):
    """Check the program of a graph, and return its layers."""
    graph = graph_of(layers, *axes)
    program, buffers = lower(graph), HostileBuffers()
    assert_same_function(Executable(program, 3, None, buffers, registers), graph, sizes, limit)
    assert (np.array(buffers.guards) == np.float32(1e30)).all()
    return [step for step in Program.from_bytes(program).steps if "ack" not in step.op]


def ops(steps):
    return [step.op for step in steps]


@pytest.mark.parametrize(("outputs", "taps"), [(2, 3), (4, 3), (6, 3), (8, 3), (4, 5), (2, 7)])
def test_winograd_transforms_correlate(outputs, taps):
    random = np.random.default_rng(0)
    samples, kernel = random.normal(size=outputs + taps - 1), random.normal(size=taps)
    axis = winograd.transforms(outputs, taps)
    result = axis.to_outputs((axis.kernel @ kernel) * axis.of_samples(samples))
    np.testing.assert_allclose(result, np.correlate(samples, kernel), atol=1e-9)


@settings(max_examples=20)
@given(
    st.integers(2, 70),
    st.integers(1, 90),
    st.sampled_from([((1, 1), 1), ((3, 3), 1), ((3, 3), 2), ((5, 5), 1), ((7, 7), 1)]),
    st.tuples(st.integers(1, 3), st.integers(1, 45), st.integers(1, 45)),
    st.sampled_from([AVX2, AVX512]),
)
def test_planar_convolutions(inputs, outputs, geometry, size, registers):
    steps = steps_of(
        lambda b, x: b.conv(x, inputs, outputs, *geometry),
        inputs,
        sizes=[*SIZES, size],
        registers=registers,
    )
    assert ops(steps) in (["Conv"], ["PixelConv"])


@pytest.mark.parametrize(
    ("bands", "channels", "registers"),
    [(1, 4, AVX2), (2, 16, AVX512), (5, 9, AVX512), (17, 32, AVX512), (31, 4, AVX2)],
)
@pytest.mark.parametrize(
    ("taps", "dilation"), [((3, 3, 3), 1), ((1, 3, 3), 2), ((3, 1, 1), 1), ((3, 1, 1), 2)]
)
def test_convolutions_over_bands(bands, channels, registers, taps, dilation):
    def layers(b, x):
        first = b("Sigmoid", b.conv(x, channels, channels, taps, dilation))
        return b("Sub", first, b.conv(first, channels, channels, (3, 3, 3)))

    steps = steps_of(layers, channels, bands, sizes=[*SIZES, (2, 21, 18)], registers=registers)
    assert [[op for op, _ in step.epilogue] for step in steps] == [["Sigmoid"], ["SubFrom"]]


@pytest.mark.parametrize(("factor", "channels"), [(2, 16), (3, 4), (4, 3), (8, 1)])
def test_a_shuffle_and_the_steps_on_either_side_join_their_convolution(factor, channels):
    def layers(b, x):
        def upsampled():
            wide = b.conv(x, 2, channels * factor**2)
            return shuffled(b, b("LeakyRelu", wide, alpha=0.2), factor)

        return b("Mul", upsampled(), upsampled())

    assert ops(steps_of(layers, 2, sizes=[*SIZES, (2, 37, 41)])) == ["Conv", "Conv"]


@pytest.mark.parametrize(("factor", "channels"), [(2, 4), (3, 4), (4, 3), (4, 9), (8, 1)])
def test_a_last_shuffle_is_done_on_the_way_out(factor, channels):
    def layers(b, x):
        return shuffled(b, b("Relu", b.conv(x, 2, channels * factor**2)), factor)

    steps_of(layers, 2, sizes=[*SIZES, (2, 37, 41)])
    run = Executable(lower(graph_of(layers, 2)), 1)
    assert run._program.steps[-1].settings["shuffle"] == factor


@pytest.mark.parametrize(("inputs", "expected"), [(4, ["Conv", "Conv"]), (1, ["Onnx", "Conv"])])
def test_repeated_edges_join_their_convolution(inputs, expected):
    def layers(b, x):
        padded = b("Pad", x, [0, 0, 1, 1] * 2, mode="edge")
        kernel = b.random.normal(size=(9, inputs, 3, 3))
        return b.conv(b("Relu", b("Conv", padded, kernel)), 9, 2)

    assert ops(steps_of(layers, inputs, sizes=[*SIZES, (2, 37, 41)])) == expected


@pytest.mark.parametrize("channels", [5, 8, 19])
def test_channels_are_pooled_joined_and_broadcast(channels):
    def layers(b, x):
        x = b.conv(x, 3, channels)
        pools = b("Concat", b("ReduceMean", x, [1]), b("ReduceMax", x, [1]), axis=1)
        gated = b("Mul", b("Sigmoid", b.conv(pools, 2, 1, (7, 7))), x)
        return b("Concat", b("Mul", gated, 0.5), b("Relu", x), pools, axis=1)

    assert "Onnx" not in ops(steps_of(layers, 3, sizes=[*SIZES, (2, 31, 33)]))


def test_a_layer_takes_any_number_of_operands():
    def layers(b, x):
        x = b.conv(x, 2, 2)
        return b("Concat", *[x] * 70, axis=1)

    assert ops(steps_of(layers, 2)) == ["Conv", "Channels"]


@pytest.mark.parametrize("with_fusion", [False, True])
def test_a_channel_gate_folds_into_one_matrix_for_each_image(with_fusion):
    def layers(b, x):
        x = b.conv(x, 2, 32)
        branch = b.channel_gate(b.conv(x, 32, 32, (1, 1)))
        if with_fusion:
            branch = b.conv(b("Concat", b("Relu", x), branch, axis=1), 64, 32, (1, 1))
        return b("Add", x, branch)

    steps = steps_of(layers, 2)
    assert ops(steps).count("PixelConv") == 1 + with_fusion
    assert "Mul" not in [op for step in steps for op, _ in step.epilogue]


def test_what_no_kernel_does_runs_as_onnx_between_them():
    def layers(b, x):
        steep = b("LeakyRelu", b("Tanh", b.conv(x, 4, 4)), alpha=3.0)
        return b.conv(b.conv(steep, 4, 4, (9, 9)), 4, 4)

    assert ops(steps_of(layers, 4)) == ["Conv", "Onnx", "Conv"]


@given(st.tuples(*[st.integers(0, 25)] * 4))
def test_margins_are_skipped_and_the_rest_is_unchanged(sides):
    def layers(b, x):
        first = b.conv(x, 2, 8)
        wide = b.conv(b("Mul", b.conv(b("Relu", first), 8, 8, (5, 5)), first), 8, 8)
        return b.conv(shuffled(b, b.conv(b("Add", wide, first), 8, 12)), 3, 2)

    x = {"x": np.random.default_rng(0).standard_normal((2, 2, 26, 29), np.float32)}
    run, margins = (
        Executable(lower(graph_of(layers, 2)), 2, None, HostileBuffers()),
        Margins(*sides),
    )
    part, whole = margins.inside(52, 58), run(x)["y"]
    cropped = run(x, margins)["y"]
    np.testing.assert_allclose(cropped[(..., *part.slices)], whole[(..., *part.slices)], atol=5e-4)
    assert np.isnan(cropped[0, 0]).sum() == 52 * 58 - part.pixels


def run_after_identity(op, values):
    def layers(b, x):
        identity = np.eye(2).reshape(2, 2, 1, 1)
        return b(op, b("Conv", x, identity, pads=[0] * 4, dilations=[1, 1]))

    x = np.array([values, np.zeros(len(values))], np.float32)[None, :, None]
    return Executable(lower(graph_of(layers, 2)), 1)({"x": x})["y"][0, 0, 0]


def test_the_sigmoid_is_accurate_over_all_of_float32():
    x = np.concatenate([np.linspace(-30, 30, 4001), [-3e38, -1e4, -89, 89, 1e4, 3e38]])
    x = x.astype(np.float32).astype(np.float64)
    exact = np.exp(-np.logaddexp(0, -x))
    np.testing.assert_allclose(run_after_identity("Sigmoid", x), exact, rtol=3e-6, atol=1e-30)


@pytest.mark.parametrize("op", ["Relu", "LeakyRelu", "Sigmoid"])
def test_no_activation_hides_a_nan(op):
    assert np.isnan(run_after_identity(op, [1.0, np.nan])).tolist() == [False, True]
