"""Files that others wrote: the onnx package's operator cases, PyTorch's exports, and a published model."""

import copy
import warnings

import numpy as np
import pytest
import torch

import minidl as md
from minidl import costs, optim

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


def test_the_operator_cases_pass_or_are_refused(tmp_path):
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = [one for one in collect_testcases() if "expanded" not in one.name and "training" not in one.name]
    # This one's stored result divides a last, partial window otherwise than ONNX Runtime and PyTorch do.
    cases = [one for one in cases if not one.name.endswith("large_count_include_pad_is_1_ceil_mode_is_True")]
    passed, failed = set(), {}
    for case in cases:
        onnx.save(case.model, tmp_path / "case.onnx")
        try:
            model = md.onnx.load(tmp_path / "case.onnx")
            inputs, wanted = (
                [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in group]
                for group in case.data_sets[0]
            )
            found = model(*map(md.tensor, inputs))
            for one, other in zip(found if isinstance(found, tuple) else [found], wanted, strict=True):
                assert (one.dtype, one.shape) == (other.dtype, other.shape)
                loose = 2.0 ** -(6 if one.dtype == "bfloat16" else 9 if one.dtype == "float16" else 17)
                np.testing.assert_allclose(one.numpy().astype(float), other.astype(float), max(case.rtol, loose), loose)
            passed.add(case.name)
        except NotImplementedError:
            pass
        except Exception as error:
            failed[case.name] = repr(error)[:200]
    assert not failed and len(passed) > 790


class Network(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        nn, self.kind = torch.nn, kind
        self.layers = {
            "cnn": lambda: nn.Sequential(
                *(
                    nn.BatchNorm2d(4),
                    nn.Conv2d(4, 6, 3, padding=1),
                    nn.PReLU(6),
                    nn.MaxPool2d(3, 2, 1),
                    nn.GroupNorm(2, 6),
                ),
                *(
                    nn.Upsample(scale_factor=2),
                    nn.ReflectionPad2d(1),
                    nn.Hardswish(),
                    nn.AdaptiveAvgPool2d(1),
                    nn.Flatten(),
                ),
            ),
            "lstm": lambda: nn.LSTM(6, 3, 2, batch_first=True, bidirectional=True),
            "gru": lambda: nn.GRU(6, 6, batch_first=True),
            "transformer": lambda: nn.TransformerEncoderLayer(6, 2, 8, activation="gelu", batch_first=True),
        }[kind]()

    def forward(self, x):
        y = self.layers(x if self.kind == "cnn" else x.flatten(1, 2))
        return y if self.kind == "cnn" else (y[0] if isinstance(y, tuple) else y)[:, -1:].squeeze(1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "opset"), [("cnn", 13), ("lstm", 13), ("gru", 17), ("transformer", 14), ("cnn", 20), ("transformer", 23)]
)
def test_pytorchs_exports_run_compile_train_and_export_again(device, kind, opset, tmp_path):
    torch.manual_seed(0)
    network, path, x = Network(kind).eval(), tmp_path / "model.onnx", torch.randn(9, 4, 5, 6)
    free = {"dynamic_shapes": [{0: "batch"}]} if opset >= 20 else {"dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(network, (x[:2],), path, input_names=["x"], opset_version=opset, dynamo=opset >= 20, **free)
    model, wanted, x = md.onnx.load(path), network(x).detach().numpy(), x.numpy()
    np.testing.assert_allclose(model(x=md.tensor(x)).numpy(), wanted, atol=2e-5)
    trainer = md.Trainer(model, costs.MSE(), optim.Adam(model.parameters(), lr=0.02))
    np.testing.assert_allclose(trainer.predict(x), wanted, atol=2e-5)
    losses = trainer.fit(x, wanted + 0.5, epochs=8)["loss"]
    assert losses[-1] < 0.7 * losses[0]
    md.save(tmp_path / "tuned.h5", model)
    md.load(tmp_path / "tuned.h5", again := md.onnx.load(path))
    md.onnx.export(path, copy.deepcopy(again), x[:1])
    np.testing.assert_allclose(onnxruntime.InferenceSession(path).run(None, {"x": x})[0], trainer.predict(x), atol=5e-5)


class Fresh(torch.nn.Module):
    """Equal weights, which exporters merge; and a buffer and a table, which they store as they do weights."""

    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3)
        self.gain, self.offset = torch.nn.Parameter(torch.tensor(1.5)), torch.nn.Buffer(torch.randn(3))

    def forward(self, x):
        return self.second(self.first(x - self.offset).tanh()) * self.gain + torch.arange(3.0).sin()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_a_step_moves_a_loaded_model_as_it_moves_pytorchs(device, dynamo, tmp_path):
    torch.manual_seed(0)
    network, path, x = Fresh().eval(), tmp_path / "model.onnx", torch.randn(8, 3)
    network.gain.requires_grad_(dynamo)  # The older exporter does not say which initializers are parameters.
    torch.onnx.export(network, (x,), path, dynamo=dynamo)
    md.onnx.export(path, md.onnx.load(path), x.numpy())
    model, given = md.onnx.load(path), md.tensor(x.numpy())
    for one, inputs, rules in ((network, x, torch.optim), (model, given, optim)):
        (one.train()(inputs) ** 3).mean().backward()
        rules.SGD([weight for name, weight in one.named_parameters() if dynamo or name != "offset"], lr=0.1).step()
    np.testing.assert_allclose(model.eval()(given).numpy(), network.eval()(x).detach().numpy(), atol=1e-4)


def parsed(path, signature, nodes):
    header = '<ir_version: 8, opset_import: ["": 18, "mine": 1]>'
    onnx.save(onnx.parser.parse_model(f"{header} g {signature} {{{nodes}}}"), path)
    return md.onnx.load(path)


def test_a_file_for_one_batch_size_is_freed_or_says_so(tmp_path):
    path, x, signature = tmp_path / "model.onnx", md.ones((5, 4)), "(float[1, 4] x) => (float[1, 4] y)"
    md.onnx.export(path, parsed(path, signature, "y = Relu(x)"), x[:1])
    assert onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})[0].shape == (5, 4)
    for width in (4, -1):
        model = parsed(path, signature, f"shape = Constant<value_ints = [1, {width}]>() y = Reshape(x, shape)")
        md.onnx.export(path, model, x[:1])
        with pytest.raises(ValueError, match="for batches of 1, not 5"):
            md.onnx.load(path)(x)


@pytest.mark.parametrize(
    "nodes",
    [
        's = Constant<value_floats = [1.0, 1.0, 1.5, 0.7]>() y = Resize<mode = "cubic">(x, "", s)',
        's = Constant<value_floats = [1.0, 1.0, 1.01, 1.01]>() y = Resize<mode = "linear">(x, "", s)',
        "i = Constant<value_int = -1>() s = SplitToSequence<axis = 1, keepdims = 0>(x) y = SequenceAt(s, i)",
        "i = Constant<value_int = 1>() n = Add(i, i) s = SplitToSequence<axis = 1>(x, n) y = SequenceAt(s, i)",
        "s = Constant<value_floats = [1.0, 2.0, 3.0]>() m = Neg(s) v = Abs(s)"
        " y, a, b = BatchNormalization<training_mode = 1>(x, s, s, m, v)",
        "r = RandomNormalLike<dtype = 1, scale = 1e-9>(x) y = Add(x, r)",
    ],
)
def test_rarer_operators_run_and_keep_their_free_axes(device, nodes, tmp_path):
    x = md.randn((2, 3, 9, 14))
    model = parsed(path := tmp_path / "model.onnx", "(float[n, 3, h, w] x) => (float[] y)", nodes)
    md.onnx.export(again := tmp_path / "again.onnx", model, md.zeros((1, 3, 8, 8)))
    for file in (path, again):
        (wanted,) = onnxruntime.InferenceSession(file).run(None, {"x": x.numpy()})
        np.testing.assert_allclose(model(x).numpy(), wanted, atol=1e-4)


def test_minilm_gives_the_runtimes_embeddings_and_exports_again(device, tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    try:
        path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except (hub.errors.LocalEntryNotFoundError, hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"cannot fetch all-MiniLM-L6-v2 ({type(error).__name__})")
    tokens = np.random.default_rng(0).integers(1000, 9000, (3, 21))
    inputs = {
        "input_ids": tokens,
        "attention_mask": (np.arange(21) < [[21], [9], [4]]) * 1,
        "token_type_ids": tokens * 0,
    }
    model, (wanted,) = md.onnx.load(path), onnxruntime.InferenceSession(path).run(None, inputs)
    np.testing.assert_allclose(md.Trainer(model).predict(inputs), wanted, atol=1e-4)
    md.onnx.export(tmp_path / "again.onnx", model, *(one[:1, :8] for one in inputs.values()))
    np.testing.assert_allclose(
        onnxruntime.InferenceSession(tmp_path / "again.onnx").run(None, inputs)[0], wanted, atol=1e-4
    )


def test_unsupported_operators_are_listed_together(tmp_path):
    with pytest.raises(NotImplementedError, match="lacks: Det, mine.Own"):
        parsed(tmp_path / "model.onnx", "(float[2, 2] x) => (float y)", "a = Det(x) y = mine.Own(a)")


def test_damage_and_weights_outside_the_folder_are_refused(tmp_path):
    md.onnx.export(path := tmp_path / "inner" / "model.onnx", md.modules.Linear(4, 3), md.zeros((1, 4)))
    whole, proto = path.read_bytes(), onnx.load(path)
    for contents in (b"<html>", *(whole[:length] for length in range(0, len(whole) - 1, 7))):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match="truncated or damaged"):
            md.onnx.load(path)
    weight = proto.graph.initializer[0]
    (tmp_path / "weights").write_bytes(weight.raw_data)
    (path.parent / "link").symlink_to(tmp_path / "weights")
    for location in ("../weights", str(tmp_path / "weights"), "link"):
        outside = copy.deepcopy(proto)
        onnx.external_data_helper.set_external_data(outside.graph.initializer[0], location)
        outside.graph.initializer[0].ClearField("raw_data")
        path.write_bytes(outside.SerializeToString())
        with pytest.raises(ValueError, match="outside its folder"):
            md.onnx.load(path)


@pytest.mark.parametrize("name", [b"Gemm", b"weight", b"transB"])
def test_a_name_that_is_no_longer_text_is_damage(name, tmp_path):
    md.onnx.export(path := tmp_path / "model.onnx", md.modules.Linear(4, 3), md.zeros((1, 4)))
    path.write_bytes(path.read_bytes().replace(name, b"\xff" + name[1:]))
    with pytest.raises(ValueError, match="truncated or damaged"):
        md.onnx.load(path)
