"""Train a convolutional network with Trainer; then save it and load it again."""

import argparse

import numpy as np

import minidl as md
from minidl import costs, data, modules as nn, optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", help="a folder of IDX files or an .npz; by default the 8 x 8 digits")
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--device", help='"cpu" or "cuda"; by default the GPU if there is one')
parser.add_argument("--output", default="cnn.h5", help="where the weights go")
args = parser.parse_args()

if args.device:
    md.set_device(args.device)
md.seed(0)

x_train, y_train, x_test, y_test = data.load(args.data)
x_train, x_test = data.as_images(x_train), data.as_images(x_test)
channels, height, width = x_train.shape[1:]


def network():
    return nn.Sequential(
        nn.Conv2d(channels, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Dropout2d(0.25),
        nn.Flatten(),
        nn.Linear(64 * (height // 4) * (width // 4), 256),
        nn.ReLU(),
        nn.Linear(256, int(y_train.max()) + 1),
    )


model, cost = network(), costs.CrossEntropy(label_smoothing=0.1)
optimizer = optim.Adam(model.parameters())
steps = args.epochs * data.count_batches(len(x_train), 128)
schedule = optim.lr_scheduler.OneCycleLR(optimizer, max_lr=4e-3, total_steps=steps)
normalise = data.Augment(mean=x_train.mean(), std=x_train.std())

trainer = md.Trainer(model, cost, optimizer, "auto", scheduler=schedule, schedule_every="step")
trainer.fit(x_train, y_train, epochs=args.epochs, batch_size=128, augment=normalise)
predictions = trainer.predict(x_test).argmax(axis=1)
print(f"Test accuracy: {np.mean(predictions == y_test):.2%}")

md.save(args.output, model)
loaded = network()
md.load(args.output, loaded)
again = md.Trainer(loaded, precision="auto").predict(x_test, augment=normalise).argmax(axis=1)
print(f"Loaded from {args.output}, a new model agrees on {np.mean(again == predictions):.0%} of the test set.")
