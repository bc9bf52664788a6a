import numpy as np
import onnx
import pytest
from onnx_oracle import assert_agree, session

import npulab
from npulab.frontends.onnx import storage

TEXT = """<ir_version: 8, opset_import: ["" : 17]>
# a comment
g (float[n,2] x) => (float[n,2] y) <float[2] w = {0.33333334, 1e-42}> {
  y = Mul(x, w)
}
"""
WEIGHT = np.random.default_rng(0).standard_normal((32, 32), np.float32)
X = np.ones((1, 32), np.float32)


@pytest.fixture
def graph():
    builder = npulab.GraphBuilder("a graph")
    x = builder.input("input:0", "float32", ("n", 32))
    hidden = builder.op("MatMul", x, builder.constant(WEIGHT, name="layer/weight"), name='/a "node"')
    return builder.build(y=builder.op("MatMul", builder.op("LeakyRelu", hidden, alpha=0.25), WEIGHT.T))


@pytest.fixture
def external(graph, tmp_path):
    (tmp_path / "model").mkdir()
    npulab.save(graph, tmp_path / "model/m.onnx", external_data=True)
    return tmp_path / "model/m.onnx"


@pytest.mark.parametrize("name", ["m.onnx", "M.ONNX", "m.onnxtxt", "my model.v2.OnnxTxt", "m.npug", "é.NPUG"])
def test_every_format_keeps_names_and_results(graph, tmp_path, name):
    npulab.save(graph, str(tmp_path / name))
    again = npulab.load(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert [node.name for node in again.nodes] == [node.name for node in graph.nodes]
    assert again.values.keys() == graph.values.keys()
    assert np.array_equal(npulab.run(again, {"input:0": X})["y"], npulab.run(graph, {"input:0": X})["y"])


@pytest.mark.parametrize("content", ["\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), TEXT.replace("\n", "\r"), TEXT[:-1]])
def test_text_as_editors_save_it(content, tmp_path):
    (tmp_path / "m.onnxtxt").write_bytes(content.encode())
    assert npulab.load(tmp_path / "m.onnxtxt").digest == npulab.load(onnx.parser.parse_model(TEXT)).digest


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.onnx", None, "cannot read .*No such file"),
        ("m.onnx", b"", "is empty"),
        ("m.onnx", onnx.parser.parse_model(TEXT).SerializeToString()[:40], "cut short"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\n", "not an ONNX model"),
        ("m.onnxtxt", TEXT.replace("Mul(x,", "Mul(x").encode(), "not ONNX text: line 4 column 13: Expected"),
        ("m.onnxtxt", (TEXT + "\0 more").encode(), "not ONNX text"),
        ("m.onnxtxt", TEXT.encode("utf-16"), "save it as UTF-8"),
        ("m.pt", b"x", "must end in .onnx, .onnxtxt or .npug"),
    ],
)
def test_bad_files_get_one_line(name, content, message, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(npulab.InputError, match=message) as refusal:
        npulab.load(tmp_path / name)
    assert "\n" not in str(refusal.value) and name in str(refusal.value)


@pytest.mark.parametrize(
    ("dtype", "fits", "wraps"),
    [("int8", -128, 128), ("uint8", 255, -1), ("uint32", 2**32 - 1, 2**32), ("int16", 7, 10**5)],
)
def test_a_typed_number_is_never_wrapped(tmp_path, dtype, fits, wraps):
    def load(number):
        text = TEXT.replace("float", dtype).replace("0.33333334, 1e-42", f"{number}, 1")
        (tmp_path / "m.onnxtxt").write_text(text)
        return npulab.load(tmp_path / "m.onnxtxt")

    assert load(fits).constants["w"].data.tolist() == [fits, 1]
    with pytest.raises(npulab.InputError, match=f"{wraps}, which {dtype} cannot hold"):
        load(wraps)


def test_bad_arguments(graph, tmp_path):
    for call in (
        lambda: npulab.load(graph),
        lambda: npulab.load(tmp_path),
        lambda: npulab.save(tmp_path / "m.onnx", graph),
        lambda: npulab.save(graph, tmp_path / "absent/m.onnx"),
        lambda: npulab.save(graph, tmp_path / "m.npug", external_data=True),
    ):
        with pytest.raises(npulab.InputError):
            call()
    assert list(tmp_path.iterdir()) == []


def test_a_failed_save_leaves_the_old_file(tmp_path):
    builder = npulab.GraphBuilder()
    narrow = builder.build(builder.op("Cast", np.ones(3, "int4"), to="float32"))
    (tmp_path / "m.onnxtxt").write_text("old")
    with pytest.raises(npulab.InputError, match="text form cannot spell"):
        npulab.save(narrow, tmp_path / "m.onnxtxt")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_weights_go_beside_a_model_that_is_too_large(graph, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_LARGEST_MODEL", 5000)
    npulab.save(graph, tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx").stat().st_size < 1000 < (tmp_path / "m.onnx.data").stat().st_size
    onnx.checker.check_model(tmp_path / "m.onnx")
    expected = session(tmp_path / "m.onnx").run(None, {"input:0": X})
    assert_agree(npulab.run(graph, {"input:0": X}).values(), expected)


def test_external_data_as_onnx_writes_it(graph, tmp_path):
    npulab.save(graph, tmp_path / "m.onnx")
    model = onnx.load(tmp_path / "m.onnx")
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    assert np.array_equal(npulab.load(tmp_path / "m.onnx").constants["layer/weight"].data, WEIGHT)


def test_a_model_can_be_saved_over_its_own_external_data(external):
    npulab.save(npulab.load(external), external, external_data=True)
    assert np.array_equal(npulab.load(external).constants["layer/weight"].data, WEIGHT)


def test_links_into_a_download_cache(external, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "m.onnx.data"):
        (tmp_path / "snapshot" / name).symlink_to(external.with_name(name).rename(external.with_name(f"{name}.blob")))
    assert np.array_equal(npulab.load(tmp_path / "snapshot/m.onnx").constants["layer/weight"].data, WEIGHT)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("location", "../outside.data", "outside the model's folder"),
        ("location", "{tmp}/outside.data", "outside the model's folder"),
        ("location", "link.data", "outside the model's folder"),
        ("location", "absent.data", "does not exist"),
        ("offset", "999999", "cut short"),
        ("offset", "far", "invalid"),
        ("length", "8", "its type needs 4096"),
    ],
)
def test_external_data_is_read_only_from_the_models_folder_and_in_full(external, tmp_path, key, value, message):
    (tmp_path / "outside.data").write_bytes(external.with_name("m.onnx.data").read_bytes())
    external.with_name("link.data").symlink_to(tmp_path / "outside.data")
    model = onnx.load(external, load_external_data=False)
    (entry,) = (entry for entry in model.graph.initializer[0].external_data if entry.key == key)
    entry.value = value.format(tmp=tmp_path)
    external.write_bytes(model.SerializeToString())
    with pytest.raises(npulab.InputError, match=message):
        npulab.load(external)


def test_a_model_in_memory_has_no_folder(external, monkeypatch):
    monkeypatch.chdir(external.parent)
    with pytest.raises(npulab.InputError, match="load the model by its path"):
        npulab.load(onnx.load(external, load_external_data=False))


def test_demo_names():
    assert npulab.load("demo:mlp").nodes


@pytest.mark.parametrize("when", ["loaded, then renamed", "renamed, then loaded", "never loaded"])
def test_the_weights_of_another_model_stay(graph, external, when):
    kept = external.with_name("kept.onnx" if when != "loaded, then renamed" else "m.onnx.bak")
    if when == "loaded, then renamed":
        npulab.load(external)
    external.rename(kept)
    if when == "renamed, then loaded":
        npulab.load(kept)
    with pytest.raises(npulab.InputError, match=f"holds the weights of .*{kept.name}"):
        npulab.save(graph, external, external_data=True)
    assert not external.exists()
    kept.unlink()
    npulab.save(graph, external, external_data=True)


def test_no_other_file_replaces_a_loaded_models_weights(external):
    graph = npulab.load(external)
    (link := external.with_name("other.npug")).symlink_to("m.onnx.data")
    with pytest.raises(npulab.InputError, match="holds the weights"):
        npulab.save(graph, link)
    assert npulab.load(external).digest == graph.digest


def test_a_link_is_not_saved_apart_from_its_weights(graph, external, tmp_path):
    (tmp_path / "m.onnx").symlink_to(external)
    with pytest.raises(npulab.InputError, match="another folder"):
        npulab.save(graph, tmp_path / "m.onnx", external_data=True)


def test_a_length_of_zero_is_no_length(external):
    model = onnx.load(external, load_external_data=False)
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == "length").value = "0"
    external.write_bytes(model.SerializeToString())
    feeds = {"input:0": X}
    assert_agree(npulab.run(npulab.load(external), feeds).values(), session(external).run(None, feeds))


@pytest.mark.parametrize("spelling", ["?", "None", "none", "-1", " -1", "*", "??", "unk", "unknown", "dynamic", " "])
def test_two_unknown_sizes_need_not_be_equal(spelling):
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [spelling] * 2) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Neg", ["x"], ["y"])], "g", [x], [y])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)])
    assert np.array_equal(npulab.run(npulab.load(model), {"x": X})["y"], -X)
