"""Train a multilayer perceptron with a hand-written, compiled loop; then save it and load it again."""

import argparse

import numpy as np
from tqdm import trange

import minidl as md
from minidl import costs, data, modules as nn, optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", help="a folder of IDX files or an .npz; by default the 8 x 8 digits")
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--device", help='"cpu" or "cuda"; by default the GPU if there is one')
parser.add_argument("--output", default="mlp.h5", help="where the weights go")
args = parser.parse_args()

if args.device:
    md.set_device(args.device)
md.seed(0)

splits = data.load(args.data)
mean, std = float(splits.x_train.mean()), float(splits.x_train.std())
x_train, x_test = ((md.tensor(x, "float32") - mean) / std for x in (splits.x_train, splits.x_test))
y_train = md.tensor(splits.y_train)


def network():
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(splits.x_train[0].size, 512),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Linear(512, 256),
        nn.ReLU(),
        nn.Linear(256, int(splits.y_train.max()) + 1),
    )


model, cost = network(), costs.CrossEntropy()
optimizer = optim.Adam(model.parameters(), lr=2e-3)
schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)


@md.compile  # Without this line the results are the same, only slower.
def step(rows):
    optimizer.zero_grad()
    with md.autocast("auto"):
        loss = cost(model(x_train[rows]), y_train[rows])
    loss.backward()
    optimizer.step()
    return loss


for _ in (bar := trange(args.epochs, unit="epoch", disable=None)):
    order = md.randperm(len(x_train))
    for start in range(0, len(order), 128):
        loss = step(order[start : start + 128])
    schedule.step()
    bar.set_postfix(loss=loss.item())  # item() waits for the device, so it is called once an epoch.


@md.no_grad()
def classify(model):
    return model.eval()(x_test).argmax(axis=1).numpy()


predictions = classify(model)
print(f"Test accuracy: {np.mean(predictions == splits.y_test):.2%}")

md.save(args.output, model)
loaded = network()
md.load(args.output, loaded)
again = classify(loaded)
print(f"Loaded from {args.output}, a new model agrees on {np.mean(again == predictions):.0%} of the test set.")
