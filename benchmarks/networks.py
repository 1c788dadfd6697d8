"""The networks, each written once for minidl and PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.workloads import Workload

MIXER_DROPOUT, CNN_DROPOUT = 0.1, 0.25
# For each stage: expansion, channels at a width of 32, blocks, stride and kernel size.
_INVERTED_STAGES = {
    "mobilenet": [
        *((1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 32, 3, 2, 3), (6, 64, 4, 2, 3)),
        *((6, 96, 3, 1, 3), (6, 160, 3, 2, 3), (6, 320, 1, 1, 3)),
    ],
    "mnasnet": [
        *((1, 16, 1, 1, 3), (3, 24, 3, 2, 3), (3, 40, 3, 2, 5), (6, 80, 3, 2, 5)),
        *((6, 96, 2, 1, 3), (6, 192, 4, 2, 5), (6, 320, 1, 1, 3)),
    ],
}


class Library(NamedTuple):
    """A library's package, layers and functions, and the two things that the libraries name differently."""

    top: Any
    nn: Any
    functional: Any
    relu6: Callable[[], Any]
    unbind: Callable[[Any], Any]


def build(library: Library, workload: Workload, dropout: bool = True) -> Any:
    """The workload's model, which gives a row of scores for each target."""
    return library.nn.Sequential(*_BUILDERS[workload.network](library, workload, dropout))


def _around(nn: Any, forward: Any, *layers: Any, **weights: Any) -> Any:
    """A module that computes forward(x, layers, *weights)."""
    names = tuple(weights)

    class Around(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layers = nn.Sequential(*layers)
            for name, value in weights.items():
                setattr(self, name, nn.Parameter(value))

        def forward(self, x: Any) -> Any:
            return forward(x, self.layers, *[getattr(self, name) for name in names])

    return Around()


def _residual(nn: Any, *layers: Any) -> Any:
    return _around(nn, lambda x, inner: x + inner(x), *layers)


def _normalised(nn: Any, inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> list[Any]:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


def _as_tokens(nn: Any, channels: int, width: int, patch: int) -> Any:
    def forward(x: Any, embed: Any) -> Any:
        return embed(x).permute(0, 2, 3, 1).reshape(x.shape[0], -1, width)

    return _around(nn, forward, nn.Conv2d(channels, width, patch, stride=patch))


def _mlp(library: Library, workload: Workload, dropout: bool) -> list[Any]:
    nn, layers = library.nn, []
    for inputs in (*workload.sample, *[workload.width] * (workload.depth - 1)):
        layers += [nn.Linear(inputs, workload.width), nn.ReLU()]
    return [*layers, nn.Linear(workload.width, workload.classes)]


def _cnn(library: Library, workload: Workload, dropout: bool) -> list[Any]:
    nn, width = library.nn, workload.width
    return [
        *(nn.Conv2d(1, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(width, 2 * width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Dropout2d(CNN_DROPOUT * dropout), nn.Flatten()),
        *(nn.Linear(2 * width * 7 * 7, 8 * width), nn.ReLU(), nn.Linear(8 * width, workload.classes)),
    ]


def _resnet9(library: Library, workload: Workload, dropout: bool) -> list[Any]:
    nn, width = library.nn, workload.width

    def block(inputs: int, outputs: int) -> list[Any]:
        return [*_normalised(nn, inputs, outputs, 3), nn.ReLU()]

    def pair(channels: int) -> Any:
        return _residual(nn, *block(channels, channels), *block(channels, channels))

    return [
        *block(workload.sample[0], width),
        *(*block(width, 2 * width), nn.MaxPool2d(2), pair(2 * width)),
        *(*block(2 * width, 4 * width), nn.MaxPool2d(2)),
        *(*block(4 * width, 8 * width), nn.MaxPool2d(2), pair(8 * width)),
        *(nn.MaxPool2d(workload.sample[1] // 8), nn.Flatten(), nn.Linear(8 * width, workload.classes)),
    ]


def _mixer(library: Library, workload: Workload, dropout: bool) -> list[Any]:
    channels, height, _ = workload.sample
    nn, width, tokens = library.nn, workload.width, (height // 4) ** 2

    def mix(size: int) -> list[Any]:
        return [nn.Linear(size, 4 * size), nn.GELU(), nn.Dropout(MIXER_DROPOUT * dropout), nn.Linear(4 * size, size)]

    layers = [_as_tokens(nn, channels, width, 4)]
    for _ in range(workload.depth):
        across_tokens = _around(nn, lambda x, inner: inner(x.swapaxes(1, 2)).swapaxes(1, 2), *mix(tokens))
        layers += [_residual(nn, nn.LayerNorm(width), across_tokens), _residual(nn, nn.LayerNorm(width), *mix(width))]
    pooled = _around(nn, lambda x, norm: norm(x).mean(1), nn.LayerNorm(width))
    return [*layers, pooled, nn.Linear(width, workload.classes)]


def _resnet(library: Library, workload: Workload, dropout: bool) -> list[Any]:
    nn, inputs, bottleneck = library.nn, workload.width, workload.network == "resnet50"
    layers = [*_normalised(nn, 3, inputs, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for stage, blocks in enumerate((3, 4, 6, 3)):
        narrow = workload.width << stage
        outputs = 4 * narrow if bottleneck else narrow
        for number in range(min(blocks, workload.depth)):
            stride = 2 if stage and not number else 1
            path = [*_normalised(nn, inputs, narrow, 1), nn.ReLU()] if bottleneck else []
            path += [*_normalised(nn, narrow if bottleneck else inputs, narrow, 3, stride), nn.ReLU()]
            path += _normalised(nn, narrow, outputs, 1 if bottleneck else 3)
            shortcut = [nn.Identity()] if inputs == outputs else _normalised(nn, inputs, outputs, 1, stride)
            both = nn.Sequential(*path), nn.Sequential(*shortcut)
            layers += [_around(nn, lambda x, paths: paths[0](x) + paths[1](x), *both), nn.ReLU()]
            inputs = outputs
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, workload.classes)]


def _inverted_residuals(library: Library, workload: Workload, dropout: bool) -> list[Any]:
    nn, inputs, last = library.nn, workload.width, 40 * workload.width
    activation = library.relu6 if workload.network == "mobilenet" else nn.SiLU
    layers = [*_normalised(nn, 3, inputs, 3, 2), activation()]
    for expansion, channels, blocks, stride, size in _INVERTED_STAGES[workload.network]:
        outputs = -(-channels * workload.width // 256) * 8
        for number in range(min(blocks, workload.depth)):
            wide = expansion * inputs
            path = [*_normalised(nn, inputs, wide, 1), activation()] if expansion > 1 else []
            path += [*_normalised(nn, wide, wide, size, 1 if number else stride, groups=wide), activation()]
            path += _normalised(nn, wide, outputs, 1)
            layers.append(_residual(nn, *path) if number else nn.Sequential(*path))
            inputs = outputs
    layers += [*_normalised(nn, inputs, last, 1), activation()]
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(last, workload.classes)]


def _convnext(library: Library, workload: Workload, dropout: bool) -> list[Any]:
    nn, width = library.nn, workload.width

    def each_pixel(*layers: Any) -> Any:
        return _around(nn, lambda x, inner: inner(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), *layers)

    def block(width: int) -> Any:
        mix = nn.LayerNorm(width, 1e-6), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        path = nn.Conv2d(width, width, 7, padding=3, groups=width), each_pixel(*mix)
        scale = library.top.full((width,), 1e-6)
        return _around(nn, lambda x, inner, scale: x + scale.reshape(-1, 1, 1) * inner(x), *path, scale=scale)

    layers = [nn.Conv2d(3, width, 4, stride=4), each_pixel(nn.LayerNorm(width, 1e-6))]
    for stage, blocks in enumerate((3, 3, 9, 3)):
        if stage:
            layers += [each_pixel(nn.LayerNorm(width, 1e-6)), nn.Conv2d(width, 2 * width, 2, stride=2)]
            width *= 2
        layers += [block(width) for _ in range(min(blocks, workload.depth))]
    head = nn.LayerNorm(width, 1e-6), nn.Linear(width, workload.classes)
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), *head]


def _transformer(library: Library, workload: Workload, causal: bool) -> list[Any]:
    """Blocks that normalise first, with heads of 64, and a last norm."""
    nn, width, heads = library.nn, workload.width, max(workload.width // 64, 2)

    def attend(x: Any, project: Any) -> Any:
        parts = project(x).reshape(x.shape[0], x.shape[1], 3, heads, -1).permute(2, 0, 3, 1, 4)
        mixed = library.functional.scaled_dot_product_attention(*library.unbind(parts), is_causal=causal)
        return mixed.swapaxes(1, 2).reshape(x.shape)

    layers = []
    for _ in range(workload.depth):
        attention = _around(nn, attend, nn.Linear(width, 3 * width)), nn.Linear(width, width)
        mix = nn.Linear(width, 4 * width), nn.GELU("tanh" if causal else "none"), nn.Linear(4 * width, width)
        layers += [_residual(nn, nn.LayerNorm(width), *attention), _residual(nn, nn.LayerNorm(width), *mix)]
    return [*layers, nn.LayerNorm(width)]


def _vit(library: Library, workload: Workload, dropout: bool) -> list[Any]:
    nn, top, width = library.nn, library.top, workload.width

    def classify(x: Any, blocks: Any, token: Any, places: Any) -> Any:
        return blocks(top.concatenate([top.broadcast_to(token, (x.shape[0], 1, width)), x], 1) + places)[:, 0]

    weights = {"token": top.zeros((1, width)), "places": top.zeros(((workload.sample[1] // 16) ** 2 + 1, width))}
    body = _around(nn, classify, *_transformer(library, workload, causal=False), **weights)
    return [_as_tokens(nn, 3, width, 16), body, nn.Linear(width, workload.classes)]


def _gpt(library: Library, workload: Workload, dropout: bool) -> list[Any]:
    nn, width = library.nn, workload.width

    def predict(ids: Any, parts: Any, places: Any) -> Any:
        hidden = parts[1](parts[0](ids) + places)
        return library.functional.linear(hidden.reshape(-1, width), parts[0].weight)

    parts = nn.Embedding(workload.ids, width), nn.Sequential(*_transformer(library, workload, causal=True))
    return [_around(nn, predict, *parts, places=library.top.zeros((*workload.sample, width)))]


def _lstm(library: Library, workload: Workload, dropout: bool) -> list[Any]:
    nn, width = library.nn, workload.width
    lstm = nn.LSTM(width, width, workload.depth, batch_first=True)
    body = _around(nn, lambda x, layers: layers[0](x)[0].reshape(-1, width), lstm)
    return [nn.Embedding(workload.ids, width), body, nn.Linear(width, workload.classes)]


def _clicks(library: Library, workload: Workload, dropout: bool) -> list[Any]:
    nn, width, (fields,) = library.nn, workload.width, workload.sample

    def look_up(ids: Any, tables: Any) -> Any:
        return library.top.concatenate([table(ids[:, field]) for field, table in enumerate(tables)], 1)

    layers = [_around(nn, look_up, *(nn.Embedding(workload.ids, width) for _ in range(fields)))]
    for inputs, outputs in ((fields * width, 16 * width), (16 * width, 8 * width)):
        layers += [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU()]
    return [*layers, nn.Linear(8 * width, 1)]


_BUILDERS = {"mlp": _mlp, "cnn": _cnn, "resnet9": _resnet9, "mixer": _mixer, "resnet50": _resnet, "resnet18": _resnet}
_BUILDERS |= {"mobilenet": _inverted_residuals, "mnasnet": _inverted_residuals, "convnext": _convnext}
_BUILDERS |= {"vit": _vit, "gpt": _gpt, "lstm": _lstm, "clicks": _clicks}
