"""Exported files under ONNX Runtime and loaded again, at other sizes than the example's."""

import numpy as np
import pytest

import minidl as md
from minidl import data, functional as F, models, modules as nn
from minidl.backend.core.primitives import PRIMITIVES
from minidl.backend.core.scalar import apply_primitive

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("error:.*differs from the model")


class Of(nn.Module):
    """`function(x, *layers)`."""

    def __init__(self, function, *layers):
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def flat(result):
    if isinstance(result, md.Tensor):
        return [result.numpy()]
    return [array for one in result if one is not None for array in flat(one)]


def under_runtime(path, *arrays):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {one.name: array for one, array in zip(session.get_inputs(), arrays)})


def check(path, model, shape, others=(), **options):
    """Export with a batch of 1, and compare at other shapes. Returns the file's operators."""
    for tensor in (*model.parameters(), *(one for name, one in model.named_buffers() if "running" in name)):
        tensor.detach().copy_(tensor + md.rand(tensor.shape) * 0.1)
    md.onnx.export(path, model, md.randn((1, *shape)), **options)
    onnx.checker.check_model(path, full_check=True)
    loaded = md.onnx.load(path)
    for x in map(md.randn, others or [(1, *shape), (6, *shape)]):
        wanted = flat(model.eval()(x))
        for found in (under_runtime(path, x.numpy()), flat(loaded(x))):
            for one, other in zip(found, wanted, strict=True):
                np.testing.assert_allclose(
                    one,
                    other,
                    rtol=2e-4,
                    atol=2e-5 * max(1, abs(other[np.isfinite(other)] * 1).max(initial=0)),
                    strict=True,
                )
    return {node.op_type for node in onnx.load(path).graph.node}


def written(x):
    y = md.zeros((len(x), 4, 6))
    y[:, 1:3] = x[:, :2] * 2
    y[:, :, ::2] += x[:, :, 1::2]
    y[y > 1] = -1.0
    y[:, [0, 3], [1, 2]] = x[:, 0, :2]
    y *= 3
    return y, y[:, 1]


class Reversal(md.Function):
    forward, backward = staticmethod(lambda ctx, x: x), staticmethod(lambda ctx, grad: -grad)


def lengths(x):
    return (x[:, :, 0] > 0).sum(1)


def pooled(x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)


# An input's shape without its batch axis, and layers or functions that take it.
CASES = {
    (4, 6): """
        nn.Linear(6, 3); nn.CosineLinear(6, 3); nn.PReLU(4); nn.ReLU(); nn.LeakyReLU(); nn.ELU(); nn.GELU(); nn.SiLU()
        nn.GELU("tanh"); nn.Mish(); nn.Softplus(); nn.Clip(-1, 1); nn.ReLU6(); nn.Hardswish(); nn.SELU(); nn.GLU()
        nn.Softmax(1); nn.LogSoftmax(-1); nn.LayerNorm((4, 6)); nn.RMSNorm(6); nn.GroupNorm(2, 4); nn.BatchNorm1d(4)
        nn.InstanceNorm1d(4); nn.LocalResponseNorm(3); nn.Dropout(); nn.Penalty(); nn.Flatten(); nn.Unflatten(2, (2, 3))
        nn.Conv1d(4, 2, 2, padding="same"); nn.AvgPool1d(3, 2, 1); nn.MaxPool1d(2); nn.CircularPad1d(2); nn.RBM(6, 3)
        nn.LSTM(6, 3, 2, batch_first=True, bidirectional=True); nn.GRU(6, 3, bias=False, batch_first=True)
        nn.RNN(6, 3, nonlinearity="relu"); nn.LSTM(6, 4, proj_size=2, batch_first=True)
        Of(lambda x, gru: gru(x, lengths=lengths(x)), nn.GRU(6, 3, batch_first=True, bidirectional=True))
        Of(lambda x, cell: cell(x[:, 0]), nn.LSTMCell(6, 3)); nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
        Of(lambda x, net: net(x, x[:, :3]), nn.Transformer(6, 2, 1, 1, 8, batch_first=True))
        Of(lambda x, net: net(x, x, x, x[:, :, 0] > 1), nn.MultiheadAttention(6, 2, add_bias_kv=True, batch_first=True))
        Of(lambda x, table: table(x.argmax(2)), nn.Embedding(6, 3, padding_idx=0))
        Of(lambda x, table: table(x.argmin(2)), nn.EmbeddingBag(6, 3))
        Of(lambda x: (x.var(1), x.std((0, 2), ddof=1), x.logsumexp(1), (x > 1).any(1), x.prod(2), x.argmax((1, 2))))
        Of(lambda x: (*md.topk(x, 2), md.sort(x, 1), md.argsort(x), md.cumsum(x, 1), md.cumprod(x, 2), x.min()))
        Of(lambda x: (x[:, ::-1, None, -2], x[..., [0, 2]], md.roll(x, 2, 1), md.tril(x), md.repeat(x, (1, 2, 1))))
        Of(lambda x: (md.einsum("bij,bkj->bik", x, x), x @ x.swapaxes(1, 2), md.cdist(x, x), F.normalize(x)))
        Of(lambda x: (F.one_hot(x.argmax(1), 4), md.take_along_axis(x, md.argsort(x, 1), 1), x.sum(0) / len(x)))
        Of(lambda x: (md.scatter_add(x, 2, md.argsort(x) // 2, x), md.stack([x, x], 1), Reversal.apply(x))); Of(written)
    """,
    (4, 6, 8): """
        nn.Conv2d(4, 6, 3, 2, 1, groups=2); nn.ConvTranspose2d(4, 2, 3, 2, 1, 1); nn.BatchNorm2d(4); nn.PixelShuffle(2)
        nn.BatchNorm2d(4, track_running_stats=False); nn.MaxPool2d(3, 2, 1, ceil_mode=True); Of(pooled)
        nn.AvgPool2d(3, 2, 1, ceil_mode=True); nn.AvgPool2d(3, 2, 1, count_include_pad=False); nn.AdaptiveAvgPool2d(1)
        nn.AdaptiveAvgPool2d((4, 3)); nn.AdaptiveMaxPool2d(5); nn.Upsample(scale_factor=2); nn.Upsample((9, 5))
        nn.Upsample(scale_factor=1.5, mode="bilinear"); nn.Upsample((7, 9), mode="bicubic", align_corners=True)
        nn.Upsample(scale_factor=(1.1, 2), mode="bicubic")
        nn.ReflectionPad2d(2); nn.ReplicationPad2d(1); nn.ConstantPad2d((1, -1, 0, 2), 3.0); nn.PixelUnshuffle(2)
        nn.Sequential(nn.Unfold(3, padding=1, stride=2), nn.Fold((6, 8), 3, padding=1, stride=2))
        Of(lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1)))
        Of(lambda x, conv: F.max_pool3d(conv(x[:, None]), 2), nn.Conv3d(1, 2, 2))
    """,
    (3, 16, 16): "models.IResNet((1, 1, 1, 1), 8, size=16, width=4); models.vit(5, 1, 8, 2, 4, 16)",
}


@pytest.mark.parametrize(
    ("shape", "source"),
    [(shape, one.strip()) for shape, text in CASES.items() for one in text.strip().replace("\n", ";").split(";")],
)
def test_a_layer_exports(shape, source, tmp_path):
    check(tmp_path / "model.onnx", eval(source), shape)


def test_every_primitive_has_its_column(tmp_path):
    def formula(x, y):
        results = []
        for name, row in PRIMITIVES.items():
            count = sum(f"{{{place}}}" in row.c for place in range(3))
            whole = [(x * 9).astype("int64"), (abs(y) * 3 + 1).astype("int64")]
            floats = [abs(x) / (1 + abs(x)) if name in ("acos", "power") or "log" in name or "sqrt" in name else x, y]
            kinds = [whole, [x > 0, y > 0] if row.typing == "bits" else floats] if row.typing != "float" else [floats]
            results += [
                apply_primitive(name, [x > y, *one][-3:] if count == 3 else one[:count]) for one in kinds if row.onnx
            ]
        return tuple(results)

    check(tmp_path / "model.onnx", Of(lambda x: md.elementwise(formula)(x[:, 0], x[:, 1])), (2, 30))


@pytest.mark.parametrize("name", ["log1p", "expm1"])
def test_tiny_arguments_keep_their_digits(name, tmp_path):
    x = np.array([[1e-20, -1e-9, 3e-7, 1e-3, -0.4, 20, -1, np.inf]], "float32")
    md.onnx.export(tmp_path / "model.onnx", Of(getattr(md, name)), md.rand(x.shape))
    with np.errstate(divide="ignore"):
        np.testing.assert_allclose(under_runtime(tmp_path / "model.onnx", x)[0], getattr(np, name)(x), 1e-5)


@pytest.mark.parametrize("opset", [{}, {"opset": 23}])
def test_attention_is_one_operator_where_the_opset_has_it(opset, tmp_path):
    def attend(x):
        mask = (x[:, :1, :, :1] > 0) & (x[:, :1, :, :1].swapaxes(2, 3) > -1)  # Some queries see no key.
        return [
            F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], *how, enable_gqa=True)
            for how in ((mask,), (None, 0, True))
        ]

    options = {"free_axes": {"input": {0: "batch", 2: "time"}}, **opset}
    operators = check(tmp_path / "model.onnx", Of(attend), (4, 6, 8), [(2, 4, 1, 8), (3, 4, 19, 8)], **options)
    assert ("Attention" in operators) == bool(opset)
    assert onnx.load(tmp_path / "model.onnx").ir_version == (11 if opset else 8)  # ONNX Runtime 1.22 ends at 10.


def test_other_axes_are_free_on_request(device, tmp_path):
    def image(x, conv):
        y = F.interpolate(F.max_pool2d(conv(x), 2), x.shape[2:], mode="bilinear")
        return y.flatten(2)[:, :, 1:] / x.shape[2] ** 0.5, x[:, :, : x.shape[2] // 2], x[:, 0, x.shape[2] - 1]

    path, free = tmp_path / "model.onnx", {"input": {0: "batch", 2: "height", 3: "width"}}
    check(path, Of(image, nn.Conv2d(3, 2, 3, 2)), (3, 20, 24), [(2, 3, 57, 9)], free_axes=free)
    free = {"input": {0: "batch", 1: "time"}}
    assert "LSTM" in check(path, nn.LSTM(4, 3, batch_first=True), (5, 4), [(3, 17, 4)], free_axes=free)
    language = Of(lambda x, gpt: gpt(x.argmax(2)), models.gpt2(1, 8, 2, 4, 16))
    check(path, language, (16, 4), [(3, 1, 4), (1, 11, 4)], free_axes=free)


def test_the_file_normalises_and_keeps_names(device, tmp_path):
    model, pixels = nn.Sequential(nn.Flatten(), nn.Linear(48, 2)), md.randint(0, 256, (5, 3, 7, 6), "uint8").numpy()
    augment, path = data.Augment(1 / 255, [0.1, 0.2, 0.3], 0.5, flip=True, size=4), tmp_path / "model.onnx"
    md.onnx.export(path, model, pixels[:2], augment=augment, classes=np.array(["é", '"b"']))
    md.onnx.export(path, loaded := md.onnx.load(path), pixels[:1])
    wanted = md.Trainer(model).predict(pixels, augment=augment)
    np.testing.assert_allclose(
        [*under_runtime(path, pixels), md.Trainer(loaded).predict(pixels)], [wanted] * 2, atol=3e-3
    )
    assert md.onnx.load(path).classes == ["é", '"b"'] and model.training
    assert [*loaded.state_dict()] == ["1.weight", "1.bias"]
    with pytest.raises(ValueError, match="at least that large"):
        md.onnx.export(path, nn.Identity(), pixels, augment=data.Augment(size=8))


def test_integer_inputs_stay_integers_unless_the_model_needs_floats(tmp_path):
    class Padded(nn.GRU):
        def forward(self, x, lengths):
            return super().forward(x, lengths=lengths)[0]

    x, counts, path = md.randn((3, 5, 2)), md.tensor([5, 0, 2]), tmp_path / "model.onnx"
    md.onnx.export(path, model := Padded(2, 3, batch_first=True), x[:1], counts[:1])
    np.testing.assert_allclose(under_runtime(path, x.numpy(), counts.numpy())[0], model(x, counts).numpy(), atol=1e-5)
    md.onnx.export(path, model := nn.Linear(1, 2), counts[:, None])
    np.testing.assert_allclose(under_runtime(path, np.array([[7]]))[0], model(md.tensor([[7.0]])).numpy(), atol=1e-5)


TIME = {"input": {0: "batch", 1: "time"}}


@pytest.mark.parametrize("example", [6, 100])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, : min(x.shape[1], 20)],
        lambda x: (y := x[:, :20]).sum(1) / y.shape[1],
        lambda x: x / max(x.shape[1], 30) + min(len(x), 500),
    ],
)
def test_a_bound_on_a_size_is_in_the_file(function, example, tmp_path):
    shapes = [(2, 1, 3), (3, 19, 3), (1, 21, 3), (600, 45, 3)]
    check(tmp_path / "model.onnx", Of(function), (example, 3), shapes, free_axes=TIME)


@pytest.mark.parametrize(
    ("function", "where"),
    [
        (lambda x: md.tanh(x) if x.shape[1] > 300 else x, "time=384, though it agrees at 64"),
        (lambda x: x * (2 if len(x) > 100 else 3), "batch=1024"),
        (
            lambda x: md.concatenate([md.cumsum(x[:, at:][:, :512], 1) for at in range(0, x.shape[1], 512)], 1),
            "time=1024",
        ),
        (lambda x: F.pad(x, (0, 0, 0, -x.shape[1] % 32)), ".*time="),
        (lambda x: x + 1 if x.shape[1] == 1 else x * 2, "time=1"),
        (lambda x: x + 1 if x.shape[1] == 6 else x * 2, "batch=2, time=6"),
        (lambda x: x * (1 if len(x) < 50 else 2), "batch=64, though it agrees at 8"),  # Not (batch + 31) // 32.
        (lambda x: x.sum(1).squeeze(), "batch=1"),
        (lambda x: (md.tanh(x) if x.shape[1] > 40 else x) + md.ones((45, 3))[md.arange(x.shape[1])], ".*time=4"),
    ],
)
def test_a_branch_far_from_the_example_gets_a_warning(function, where, tmp_path):
    with pytest.warns(UserWarning, match=f"differs from the model at {where}"):
        md.onnx.export(tmp_path / "model.onnx", Of(function), md.randn((1, 6, 3)), free_axes=TIME)


def test_a_u_net_pads_and_crops_by_the_difference_of_two_sizes(tmp_path):
    def joined(x, up):
        y = up(F.max_pool2d(x, 4))
        down, across = x.shape[2] - y.shape[2], x.shape[3] - y.shape[3]
        padded = F.pad(y, [across // 2, across - across // 2, down // 2, down - down // 2])
        return x + padded, x[:, :, down // 2 : down // 2 + y.shape[2]]

    free, shapes = {"input": {0: "batch", 2: "height", 3: "width"}}, [(2, 1, 8 + one, 99 - one) for one in range(4)]
    check(tmp_path / "model.onnx", Of(joined, nn.ConvTranspose2d(1, 1, 4, 4)), (1, 32, 32), shapes, free_axes=free)
    check(tmp_path / "again.onnx", md.onnx.load(tmp_path / "model.onnx"), (1, 32, 32), shapes)


def test_resizing_and_global_pooling_keep_their_free_axes_when_exported_again(tmp_path):
    def resized(x):
        y = F.interpolate(F.max_pool2d(x, 2), x.shape[2:], mode="bilinear", align_corners=True)
        pooled = F.adaptive_max_pool2d(x, 1) + F.avg_pool2d(x, x.shape[2:])
        return y, pooled, F.interpolate(x.flatten(2), scale_factor=2, mode="linear")

    path, free = tmp_path / "model.onnx", {"input": {0: "batch", 2: "height", 3: "width"}}
    check(path, Of(resized), (2, 12, 16), [(2, 2, 9, 30)], free_axes=free)
    check(path, md.onnx.load(path), (2, 12, 16), [(2, 2, 9, 30)])


def test_packed_sequences_export(tmp_path):
    def packed(x, lstm):
        counts = md.maximum(lengths(x), 1)
        steps, states = lstm(nn.pack_padded_sequence(x, counts, batch_first=True, enforce_sorted=False))
        return nn.pad_packed_sequence(steps, batch_first=True, total_length=x.shape[1])[0], states

    model = Of(packed, nn.LSTM(3, 2, bidirectional=True))
    check(tmp_path / "model.onnx", model, (6, 3), [(4, 11, 3), (1, 2, 3)], free_axes=TIME)


def test_what_a_model_keeps_during_an_export_has_values(device, tmp_path):
    class Keeping(nn.Linear):
        def forward(self, x):
            self.last, tables[len(x)] = x * self.bias[0].item(), md.arange(len(x))
            return self.last

    tables = {}
    md.onnx.export(tmp_path / "model.onnx", model := Keeping(3, 3), md.ones((2, 3)))
    assert model.last.tolist() == [[model.bias[0].item()] * 3] * 2
    assert all(table.tolist() == [*range(size)] for size, table in tables.items())


def overwritten(x):
    y = x * 2
    y.data[:, 0] = 0
    return y


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, r"reading on the host .* in 1 \(Of\)"),
        (lambda x: x[x > 0], "indexing with a mask"),
        (lambda x: x + md.randperm(3) + md.randint(0, 2, 3), r"randperm in 1 \(Of\); nor randint in 1"),
        (lambda x: md.Tensor(x.data * 2) + 1, "outside minidl's operations"),
        (lambda x: nn.pad_packed_sequence(nn.pack_padded_sequence(x, (x * 0 + 1).sum(0) / len(x))), "total_length"),
        (overwritten, "a write to a tensor's .data"),
        (lambda x: x + md.tensor(np.arange(len(x)))[:, None], "made on the host"),
        (lambda x: x * 2 ** len(x), "no simple way"),
        (lambda x: sum(row for row in x), "other operations at other sizes"),
    ],
)
def test_what_cannot_be_exported_is_named_and_the_old_file_stays(function, message, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(b"old")
    with pytest.raises(NotImplementedError, match=message):
        md.onnx.export(path, nn.Sequential(nn.Tanh(), Of(function)), md.randn((2, 3)))
    assert path.read_bytes() == b"old"


def test_weights_that_runtimes_cannot_use_get_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="bfloat16 weights"):
        md.onnx.export(tmp_path / "model.onnx", nn.Conv1d(2, 2, 1).astype("bfloat16"), md.ones((1, 2, 3)))


def test_large_weights_go_beside_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(md.onnx.writing, "_MOST_INLINE", 10)
    check(tmp_path / "model.onnx", nn.Linear(4, 300), (4,))
    assert len([*tmp_path.glob("model.onnx.*.data")]) == 1
