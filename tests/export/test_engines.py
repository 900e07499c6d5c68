"""Real engines from the real builder. Nothing here runs one, unless there is a GPU."""

import re
import sys

import onnx
import pytest
from click.testing import CliRunner

from hsr_export import engines
from hsr_export.cli import main
from hsr_export.precisions.quantise import observe_layers, quantised
from hsr_runtime import BackendError
from hsr_runtime.backends.gpu import presence
from hsr_runtime.backends.gpu.shapes import Profile
from hsr_runtime.backends.trt import builder, installation, library
from hsr_runtime.backends.trt.store import EngineStore, Target
from hsr_runtime.model.bundle import Bundle, builtin_bundle
from hsr_runtime.model.signatures import LaunchShape
from stand_in_gpu import redraft, with_fp16
from tiny_models import tiny_checkpoint


@pytest.fixture(autouse=True)
def _engine_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HSR_CACHE_DIR", str(tmp_path / "cache"))


def build(bundle, graph, timings=b""):
    profile = builder.input_shapes(
        Bundle(bundle), "tile", Profile(LaunchShape(1, 40, 40), LaunchShape(2, 40, 40))
    )
    return builder.build_engine("tile", graph.SerializeToString(), profile, 1 << 30, timings)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("name", ["scsfinet-all", "pudpn-keys"])
def test_the_parser_sees_the_precision_that_was_exported(exported, tmp_path, name, precision):
    draft = redraft(with_fp16(exported(name), tmp_path / "half"), tmp_path / "all")
    graph, probe = onnx.load(draft.path / "tile.fp32.onnx"), draft.as_bundle().probe
    layers = observe_layers(graph, [probe.inputs("tile")], 1)
    draft.add("tile.int8.onnx", quantised(graph, layers, layers).SerializeToString())
    plan, record = EngineStore(draft.as_bundle(), Target()).build_for_bundle("tile", precision)

    assert plan[1:4] == b"trt"
    assert set(record.tensors.values()) == {"fp32"}
    assert ("checksum" in record.tensors) == (precision != "fp32")
    count, bicubic = sum(n.op_type == "Conv" for n in graph.graph.node), name.endswith("all")
    expected = {
        "fp32": {"fp32": count},
        "fp16": {"fp16": count - bicubic, "fp32": bicubic},
        "int8": {"int8": len(layers), "fp16": count - len(layers) - bicubic, "fp32": bicubic},
    }[precision]
    assert record.convolutions == {kind: n for kind, n in expected.items() if n}
    assert record.convolutions[precision] >= count / 3


@pytest.mark.skipif(presence.has_gpu(), reason="this machine has a GPU")
@pytest.mark.parametrize("name", ["scsfinet-all", "pudpn-keys"])
def test_engines_built_away_from_a_gpu_are_marked_as_never_run(exported, tmp_path, name):
    draft = redraft(exported(name), tmp_path / "engines.hsr")
    report, bundle = engines.add_engines(draft, "fp32"), draft.as_bundle()
    assert report.verified_on is None
    assert report.names == [f"engines/{role}.fp32.engine" for role in ("survey", "tile")]
    for engine, record in bundle.engines.items():
        assert bundle.read(engine)[1:4] == b"trt"
        assert record.verified_on is None
    least, _, greatest = bundle.engines["engines/tile.fp32.engine"].profile["keys"]
    assert (least[2:], greatest[2] >= 256 + 2 * bundle.spec.halo) == ((1, 1), True)


def test_the_built_in_model_builds(tmp_path):
    draft = redraft(builtin_bundle(4), tmp_path / "engines.hsr")
    assert "engines/tile.fp16.engine" in engines.add_engines(draft, "fp16").names
    assert list(draft.manifest.engines["engines/tile.fp16.engine"].convolutions) == ["fp16"]


def test_a_size_baked_into_a_graph_fails_the_build(exported):
    graph = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18]>
        baked (float[batch, 6, height, width] keys, float[1, length] context)
            => (float[1, 6, 40, 40] detail) <int64[4] shape = {1, 6, 40, 40}> {
            detail = Reshape(keys, shape)
        }""")
    with pytest.raises(BackendError, match="does not hold for every tile size"):
        build(exported("pudpn-keys"), graph)


def test_an_operator_that_tensorrt_lacks_is_named_in_one_line(exported):
    graph = onnx.load(exported("pudpn-keys") / "tile.fp32.onnx")
    next(node for node in graph.graph.node if node.op_type == "Sigmoid").op_type = "Unheard"
    with pytest.raises(BackendError, match=r"^[^\n]*could not read tile[^\n]*Unheard[^\n]*$"):
        build(exported("pudpn-keys"), graph)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_timing_cache_calls_work_on_the_real_builder_even_with_a_bad_cache(
    exported, monkeypatch
):
    monkeypatch.setattr(builder, "IS_RTX", False)
    bundle = exported("pudpn-keys")
    assert build(bundle, onnx.load(bundle / "tile.fp32.onnx"), b"not timings").plan


def test_asking_for_an_engine_with_no_builder_says_what_to_install(tmp_path, monkeypatch):
    tiny_checkpoint("pudpn-keys").save(model := tmp_path / "model.pt")
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, library.__name__)
        patch.setattr(installation, "find_spec", lambda name: None)
        done = CliRunner().invoke(main, [str(model), "--engine"])
        assert not engines.will_build(None)
    assert (done.exit_code, list(tmp_path.iterdir())) == (1, [model])
    assert re.search(r"pip install '\.\[tensorrt(-rtx)?(-cu12)?\]'", done.output)

    monkeypatch.setattr(library, "IS_RTX", False)
    monkeypatch.setattr(presence, "has_gpu", lambda: False)
    with pytest.raises(BackendError, match="builds engines only on a GPU"):
        engines.will_build(True)
