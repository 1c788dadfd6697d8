"""Train ResNet-9 with augmentation. The recipe is David Page's for CIFAR-10, with milder shifts and cutout."""

import argparse
import time

import minidl as md
from minidl import costs, data, models, modules as nn, optim, training

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", help="a folder of IDX files or of images, or an .npz; by default the 8 x 8 digits")
parser.add_argument("--epochs", type=int, default=16)
parser.add_argument("--batch-size", type=int, default=256)
parser.add_argument("--width", type=int, default=64, help="the first layer's channels; lower it on a CPU")
parser.add_argument("--device", help='"cpu" or "cuda"; by default the GPU if there is one')
parser.add_argument("--checkpoint", help="a file to save the run to, and to resume it from")
parser.add_argument("--output", default="resnet.h5", help="where the weights go")
args = parser.parse_args()

if args.device:
    md.set_device(args.device)
md.seed(0)

x_train, y_train, x_test, y_test = data.load(args.data)
x_train, x_test = data.as_images(x_train), data.as_images(x_test)
channels, side = x_train.shape[1], min(x_train.shape[2:])
augment = data.Augment(
    mean=x_train[::10].mean(axis=(0, 2, 3)),
    std=x_train[::10].std(axis=(0, 2, 3)),
    flip=args.data is not None,  # A mirrored shoe is a shoe, but a mirrored digit is no digit.
    shift=side // 14,
    cutout=side // 4,
)


class Damped(nn.Module):
    """Small scores keep the last layer stable under the high learning rate that suits the others."""

    def forward(self, scores):
        return scores * 0.125


class Report(training.Callback):
    def on_fit_start(self, trainer):
        self.start = time.perf_counter()

    def on_epoch_end(self, trainer, logs):
        seconds = time.perf_counter() - self.start
        print(f"Epoch {trainer.epoch:2}: loss {logs['loss']:.4f}, test {logs['val_accuracy']:.2%}, {seconds:.1f} s")


model = nn.Sequential(*models.resnet9(int(y_train.max()) + 1, channels, args.width), Damped())
optimizer = optim.SGD(model.parameters(), momentum=0.9, nesterov=True, weight_decay=5e-4)
schedule = optim.lr_scheduler.OneCycleLR(
    optimizer,
    max_lr=0.4 * args.batch_size / 512,
    total_steps=args.epochs * data.count_batches(len(x_train), args.batch_size, drop_last=True),
    pct_start=0.2,
    anneal_strategy="linear",
    cycle_momentum=False,
)
trainer = md.Trainer(model, costs.CrossEntropy(label_smoothing=0.1), optimizer, "auto", schedule, "step")
history = trainer.fit(
    x_train,
    y_train,
    args.epochs,
    args.batch_size,
    validation=(x_test, y_test),  # Only to report: nothing is chosen by it.
    augment=augment,
    drop_last=True,
    checkpoint=args.checkpoint,
    resume=args.checkpoint is not None,
    callbacks=[Report()],
    progress=False,
)
print(f"Test accuracy: {history['val_accuracy'][-1]:.2%}")
md.save(args.output, model)
