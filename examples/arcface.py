"""Learn an embedding with an ArcFace margin, and judge it by nearest neighbours. Also runs under mpiexec."""

import argparse

import numpy as np
from matplotlib.figure import Figure  # From the plot extra: pip install ".[plot]"

import minidl as md
from minidl import costs, data, modules as nn, optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", help="an .npz or a folder, whose test classes may be new; by default the 8 x 8 digits")
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--sample-rate", type=float, default=1.0, help="the share of the classes that a step takes")
parser.add_argument("--device", help='"cpu" or "cuda"; by default the GPU if there is one')
parser.add_argument("--output", default="arcface.png", help="where the plot goes")
args = parser.parse_args()

if args.device:
    md.set_device(args.device)
group = md.distributed.init()
md.seed(0)

x_train, y_train, x_test, y_test = data.load(args.data)
x_train, x_test = data.as_images(x_train), data.as_images(x_test)
classes, y_train = np.unique(y_train, return_inverse=True)
channels, height, width = x_train.shape[1:]
features, batch_size = 128, 64


def block(inputs, outputs):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True))


model = nn.Sequential(
    block(channels, 32),
    block(32, 64),
    block(64, 128),
    nn.Flatten(),
    nn.Dropout(0.2),
    nn.Linear(128 * -(-height // 8) * -(-width // 8), features, bias=False),
    nn.BatchNorm1d(features),
)
# The head holds one centre for each training class, shared out between the ranks. Only the model is kept.
margin = costs.MarginCrossEntropy(margin2=0.3, scale=16, monotonic=True)
head = costs.PartialFC(features, len(classes), margin, group, args.sample_rate)

optimizer = optim.Adam([*model.parameters(), *head.parameters()])
steps = args.epochs * data.count_batches(len(x_train), batch_size, drop_last=True)
schedule = optim.lr_scheduler.OneCycleLR(optimizer, max_lr=4e-3, total_steps=steps)
augment = data.Augment(mean=x_train.mean(), std=x_train.std(), shift=min(height, width) // 14)

trainer = md.Trainer(model, head, optimizer, "auto", scheduler=schedule, schedule_every="step", group=group)
trainer.fit(x_train, y_train, epochs=args.epochs, batch_size=batch_size, augment=augment, drop_last=True)
embeddings = trainer.predict(x_test)


def unit(vectors):
    vectors = vectors.reshape(len(vectors), -1).astype(np.float32)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def neighbour_accuracy(vectors):
    """How often the nearest other test sample, by cosine, has the same class."""
    cosines = unit(vectors) @ unit(vectors).T
    np.fill_diagonal(cosines, -np.inf)
    return np.mean(y_test[cosines.argmax(axis=1)] == y_test)


def plot(vectors, labels):
    figure = Figure(figsize=(11, 5), layout="constrained")
    left, right = figure.subplots(1, 2)
    shown = np.isin(labels, np.unique(labels)[:10])
    centred = vectors[shown] - vectors[shown].mean(axis=0)
    points = centred @ np.linalg.svd(centred, full_matrices=False).Vh[:2].T
    left.scatter(*points.T, c=np.unique(labels[shown], return_inverse=True)[1], cmap="tab10", s=14)
    left.set(title="Embeddings of up to ten test classes", xlabel="principal axis 1", ylabel="principal axis 2")
    first, second = np.triu_indices(min(len(vectors), 2000), 1)
    cosines, same = (vectors[:2000] @ vectors[:2000].T)[first, second], labels[first] == labels[second]
    for chosen, name in ((~same, "different classes"), (same, "the same class")):
        right.hist(cosines[chosen], bins=80, range=(-1, 1), density=True, alpha=0.6, label=name)
    right.set(title="Pairs of test samples", xlabel="cosine", ylabel="density")
    right.legend()
    figure.savefig(args.output)


if group.rank == 0:
    unseen = np.setdiff1d(y_test, classes).size
    print(f"Nearest-neighbour accuracy on {np.unique(y_test).size} test classes, {unseen} of them unseen in training:")
    print(f"  embeddings: {neighbour_accuracy(embeddings):.2%}\n  raw pixels: {neighbour_accuracy(x_test):.2%}")
    plot(unit(embeddings), y_test)
    print(f"Plotted them in {args.output}.")
