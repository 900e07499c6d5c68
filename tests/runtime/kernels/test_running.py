"""Programs under threads, caches and damage, and the finish kernel."""

import gc
import itertools
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hsr_export.sample_scenes import textured_scene
from hsr_runtime import BackendError, ModelError, Upscaler
from hsr_runtime.kernels import compiler
from hsr_runtime.kernels.buffers import Buffers
from hsr_runtime.kernels.executable import Executable
from hsr_runtime.kernels.streaming import copy_uncached
from hsr_runtime.model.bundle import Bundle, builtin_bundle
from hsr_runtime.model.program import Program
from tiny_models import radiance

PROGRAM = Bundle(builtin_bundle(4)).read("tile.fp32.cpu.npz")
KEYS = {"keys": textured_scene(16, 29, 43)[None]}
UPSCALE = """
import hashlib, logging, sys, numpy
from hsr_runtime import Upscaler
logging.basicConfig(level=logging.DEBUG)
cube = numpy.random.default_rng(0).random((120, 50, 60), numpy.float32)
result = Upscaler(backend="cpu").upscale(cube)
print(hashlib.sha256(result).hexdigest(), "onnxruntime" in sys.modules)
"""
FORK = """
import os, signal, sys, threading, numpy
from hsr_runtime import Upscaler
from hsr_runtime.kernels import compiler
upscaler, cube = Upscaler(backend="cpu", threads=2), numpy.random.default_rng(0).random((5, 30, 30))
expected = upscaler.upscale(cube)
compiler._linking.acquire()  # as if another thread were compiling
threading.Timer(0.2, compiler._linking.release).start()
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(120)
assert (upscaler.upscale(cube) == expected).all()
assert any(thread.name.startswith("hsr-kernel") for thread in threading.enumerate())
"""


def test_results_are_bit_equal_for_any_count_of_threads_and_callers():
    alone, shared = Executable(PROGRAM, 1)(KEYS)["detail"], Executable(PROGRAM, 7)
    with ThreadPoolExecutor(4) as callers:
        for result in callers.map(shared, [KEYS] * 12):
            np.testing.assert_array_equal(result["detail"], alone)


def test_a_large_machine_runs_tiles_side_by_side_to_the_same_pixels():
    cube = radiance(64, 96)
    with Upscaler(backend="cpu", threads=9, tile=32) as many:
        assert many.backend.parallel_tiles == 3
        alone = Upscaler(backend="cpu", threads=1, tile=32).upscale(cube)
        np.testing.assert_array_equal(many.upscale(cube), alone)


def test_a_forked_process_gets_helpers_of_its_own_and_a_free_compiler():
    assert subprocess.run([sys.executable, "-c", FORK]).returncode == 0


def test_a_tile_that_runs_out_of_memory_lets_go_of_its_buffers(monkeypatch):
    def limited(floats):
        if floats + sum(buffer.size for buffer in alive.values()) > 4_000_000:
            raise MemoryError
        alive[next(names)] = buffer = np.empty(floats, np.float32)
        return buffer

    alive, names = weakref.WeakValueDictionary(), itertools.count()
    monkeypatch.setattr("hsr_runtime.kernels.buffers.aligned", limited)
    gc.disable()
    try:
        with Upscaler(backend="cpu", threads=1) as upscaler:
            tiles = list(upscaler.tiles(radiance(90, 90)))
    finally:
        gc.enable()
    assert len(tiles) == 4


def test_kernels_are_cached_and_a_damaged_or_unwritable_cache_changes_nothing(tmp_path):
    def upscale(cache, **variables):
        environment = os.environ | {"HSR_CACHE_DIR": str(cache)} | variables
        line = [sys.executable, "-c", UPSCALE]
        done = subprocess.run(line, env=environment, capture_output=True, text=True, check=True)
        return done.stdout, done.stderr.count("compiling"), done.stderr.count("WARNING")

    result, compiled, warnings = upscale(tmp_path, OPENBLAS_NUM_THREADS="2")
    assert (result.split()[1], compiled > 5, warnings) == ("False", True, 0)
    assert upscale(tmp_path, OPENBLAS_NUM_THREADS="1") == (result, 0, 0)
    damaged = next(tmp_path.glob("kernels/conv.*.o"))
    damaged.write_bytes(damaged.read_bytes()[:-100])
    assert upscale(tmp_path) == (result, 1, 1)
    assert upscale(damaged / "not a folder") == (result, compiled, 0)


def test_a_system_that_forbids_executable_memory_is_named(monkeypatch):
    def refuse():
        raise OSError(13, "Permission denied")

    monkeypatch.setattr(llvm, "check_jit_execution", refuse)
    monkeypatch.setattr(compiler, "_linker", compiler._Linker)
    with pytest.raises(BackendError, match="forbids executable memory"):
        Upscaler(backend="cpu")


def convolutions(program):
    return [step for step in program.steps if step.op == "Conv"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda p: convolutions(p)[1].settings.update(channels=56),
        lambda p: convolutions(p)[1].settings.update(taps=5),
        lambda p: convolutions(p)[1].settings.update(shuffle=-2),
        lambda p: convolutions(p)[1].settings.update(shuffle=2),
        lambda p: convolutions(p)[1].epilogue.append(("Exec", None)),
        lambda p: convolutions(p)[-1].epilogue.append(("Add", convolutions(p)[0].outputs[0])),
        lambda p: convolutions(p)[-1].epilogue.append(("Add", convolutions(p)[0].inputs[0])),
        lambda p: p.steps.insert(4, convolutions(p)[0]),
        lambda p: p.steps[1].settings.update(axes=[2]),
        lambda p: p.steps.remove(convolutions(p)[3]),
    ],
)
def test_a_program_whose_sizes_disagree_never_reaches_a_kernel(damage):
    program = Program.from_bytes(PROGRAM)
    damage(program)
    with pytest.raises((ModelError, BackendError), match="CPU program"):
        Executable(program.to_bytes(), 2)(KEYS)


def test_buffers_are_used_again_and_do_not_pile_up_as_tiles_grow():
    buffers = Buffers()
    buffers.give_back(large := buffers.take(100_000))
    for floats in range(1000, 2000):
        buffers.give_back(buffers.take(floats))
    assert sum(buffer.size for buffer in buffers._spare) < large.size + 4000
    assert buffers.take(90_000) is large


@given(st.integers(0, 70), st.integers(0, 70), st.integers(512, 700))
def test_an_uncached_copy_fills_its_box_and_nothing_else(left, start, length):
    source = np.random.default_rng(0).integers(1, 255, (3, 700, 800), np.uint8)
    source, whole = source[..., start : start + length], np.zeros((3, 702, 801), np.uint8)
    copy_uncached(source, box := whole[:, 1:-1, left : left + length])
    np.testing.assert_array_equal(box, source)
    assert np.count_nonzero(whole) == source.size
