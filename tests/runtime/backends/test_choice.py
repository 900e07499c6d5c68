import logging
import re
import subprocess
import sys
from types import SimpleNamespace

import onnxruntime
import pytest

from hsr_runtime import BackendError, InputError, Upscaler, extras
from hsr_runtime.backends import doctor, onnx_cuda
from hsr_runtime.backends.gpu import presence
from hsr_runtime.backends.trt import installation
from hsr_runtime.model.bundle import Bundle
from hsr_runtime.model.program import Program
from stand_in_gpu import Machine, redraft
from tiny_models import detail_error, radiance

without_gpu = pytest.mark.skipif(presence.has_gpu(), reason="this machine has a GPU")
cpu_wheel = pytest.mark.skipif(
    "CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="the GPU wheel is here"
)


def chosen(bundle, **options):
    with Upscaler(bundle, **options) as upscaler:
        return upscaler.backend.name, upscaler.backend.precision


@without_gpu
def test_auto_with_no_gpu_loads_no_gpu_library_and_says_nothing(bundle):
    script = (
        "import logging, sys; logging.basicConfig(level='INFO'); from hsr_runtime import Upscaler;"
        "print(Upscaler(sys.argv[1]).backend.name,"
        "{'cuda', 'tensorrt', 'tensorrt_rtx', 'torch'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script, bundle], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("cpu set()\n", "")


@without_gpu
@pytest.mark.parametrize(
    "options", [{"backend": "tensorrt"}, {"devices": [0]}, {"backend": "torch", "devices": [0]}]
)
def test_asking_for_a_gpu_that_is_missing_is_one_clear_line(bundle, options):
    with pytest.raises(BackendError, match=r"^[^\n]*NVIDIA driver[^\n]*cpu backend$"):
        Upscaler(bundle, **options)


@cpu_wheel
def test_a_missing_backend_gives_the_line_that_installs_it(bundle, monkeypatch):
    with pytest.raises(BackendError, match=r"pip uninstall .* pip install '\.\[gpu\]'"):
        Upscaler(bundle, backend="cuda")
    monkeypatch.setattr(installation, "find_spec", lambda name: None)
    with pytest.raises(BackendError, match=r"pip install '\.\[tensorrt(-rtx)?\]'"):
        Upscaler(bundle, backend="tensorrt")
    with pytest.raises(BackendError, match="no backend is named 'metal'"):
        Upscaler(bundle, backend="metal")


def test_the_cpu_backend_names_its_extra(exported):
    script = (
        "import sys, numpy, hsr_runtime; sys.modules['onnxruntime'] = None\n"
        "hsr_runtime.Upscaler(sys.argv[1], backend='cpu').upscale(numpy.ones((7, 8, 8)))"
    )
    line = [sys.executable, "-c", script, exported("pudpn-keys")]
    said = subprocess.run(line, capture_output=True, text=True).stderr.splitlines()[-1]
    assert re.search(r"BackendError: .*onnxruntime.* pip install '\.\[cpu\]'", said)


def test_the_cpu_backend_refuses_a_device(bundle):
    with pytest.raises(InputError, match="uses no GPU"):
        Upscaler(bundle, backend="cpu", devices=[0])


@cpu_wheel
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_session_that_fell_back_to_the_cpu_is_an_error(bundle):
    with pytest.raises(BackendError, match="could not start CUDA"):
        onnx_cuda.cuda_session((bundle / "finish.fp32.onnx").read_bytes(), 0, 0)


@cpu_wheel
def test_auto_says_why_it_passes_over_a_stand_in_gpu(bundle, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    machine = Machine(monkeypatch)
    assert chosen(bundle) == ("tensorrt", "fp16")
    machine.tamper = lambda role, outputs: role == "tile" and outputs["detail"].fill(0)
    assert chosen(bundle) == ("cpu", "fp32")
    assert "through tensorrt: " in caplog.text
    assert "fails the bundle's probe" in caplog.text
    assert "through cuda: the cuda backend needs onnxruntime-gpu" in caplog.text
    with pytest.raises(BackendError, match="no backend can use the GPU"):
        chosen(bundle, devices=[0])
    machine.add_onnxruntime_gpu()
    assert chosen(bundle) == ("cuda", "fp16")


@without_gpu
def test_a_named_engine_that_cannot_run_is_an_error(bundle, tmp_path):
    engine = redraft(bundle, tmp_path / "copy.hsr").path / "tile.fp16.engine"
    engine.touch()
    with pytest.raises(BackendError, match=r"engine cannot run.*name the bundle .*copy\.hsr$"):
        chosen(engine)
    with pytest.raises(InputError, match="runs only on tensorrt, not on cpu"):
        chosen(engine, backend="cpu")


@without_gpu
def test_the_doctor_gives_each_backend_its_fix_and_sees_clashing_wheels(monkeypatch):
    lines = list(doctor.diagnose())
    assert any(line.startswith("  cpu       usable: cpu (fp32") for line in lines)
    assert any(line.startswith("  tensorrt  not usable: ") and "driver" in line for line in lines)
    monkeypatch.setattr(extras, "installed_version", lambda name: "onnxruntime" in name and "1.0")
    (problem,) = (line for line in doctor.diagnose() if line.startswith("Problem"))
    assert "pip uninstall -y onnxruntime onnxruntime-gpu" in problem


def tensorrt_line():
    return next(line for line in doctor.diagnose() if line.startswith("  tensorrt"))


def test_the_doctor_calls_tensorrt_usable_only_once_it_has_run(machine):
    text = "\n".join(doctor.diagnose())
    assert "Stand-in (GPU 0), SM86, 8.0 of 8.0 GiB free; the driver supports CUDA 13.0" in text
    assert "tensorrt  usable" in text
    assert "To use the GPU" not in text
    assert machine.driver.held == 0
    machine.tamper = lambda role, outputs: outputs["detail"].fill(0)
    assert re.search("not usable: .*fails the bundle's probe", tensorrt_line())


@cpu_wheel
def test_the_doctor_sees_a_driver_that_is_too_old_for_the_library(machine, monkeypatch):
    monkeypatch.setattr(presence, "cuda_version", lambda: (12, 4))
    lines = list(doctor.diagnose())
    assert re.search(r"not usable: .* CUDA 13, .* CUDA 12\.4: .*-cu12\]", tensorrt_line())
    assert re.fullmatch(r"To use the GPU: .*pip install '\.\[tensorrt-cu12\]'", lines[-1])
    assert not machine.builds


@pytest.mark.parametrize("flaw", ["absent", "unknown", "stale"])
def test_onnx_runtime_runs_a_graph_whose_program_is_unfit(exported, tmp_path, caplog, flaw):
    bundle, name = exported("pudpn-keys"), "tile.fp32.cpu.npz"
    draft = redraft(bundle, tmp_path / "copy.hsr")
    program = Program.from_bytes(Bundle(bundle).read(name))
    if flaw == "absent":
        del draft.manifest.files[name]
    else:
        if flaw == "unknown":
            program.steps[-1].op = "OfALaterRelease"
        else:
            program.constants = {
                k: v * (2 if v.dtype.kind == "f" else 1) for k, v in program.constants.items()
            }
        draft.add(name, program.to_bytes())
    scene = radiance(20, 30)
    result, expected = (
        Upscaler(path, backend="cpu").upscale(scene) for path in (draft.as_bundle().path, bundle)
    )
    assert 0 < detail_error(result, expected, scene) < 1e-3
    assert ("runs in ONNX Runtime" in caplog.text) == (flaw != "absent")


def test_a_gpu_runs_int8_only_when_asked(bundle, machine, tmp_path):
    draft = redraft(bundle, tmp_path / "int8.hsr")
    draft.add("tile.int8.onnx", (bundle / "tile.fp32.onnx").read_bytes())
    draft.manifest.probe_limits["int8"] = 0.1
    assert chosen(draft.as_bundle().path) == ("tensorrt", "fp16")
    assert chosen(draft.path, precision="int8") == ("tensorrt", "int8")


@pytest.mark.parametrize(("precision", "tensor_cores"), [("fp32", "0"), ("fp16", "1")])
def test_only_an_fp16_session_is_set_up_for_tensor_cores(monkeypatch, precision, tensor_cores):
    def session(graph, settings, providers, enable_fallback):
        return SimpleNamespace(get_providers=lambda: [providers[0][0]], options=providers[0][1])

    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    options = onnx_cuda.cuda_session(b"", 0, 0, precision).options
    assert options["use_tf32"] == options["prefer_nhwc"] == tensor_cores
