"""Train a DCGAN with a gradient penalty and averaged weights, and draw its samples."""

import argparse
from pathlib import Path
from types import SimpleNamespace

from matplotlib.figure import Figure  # From the plot extra: pip install ".[plot]"
from tqdm import trange

import minidl as md
from minidl import costs, data, functional as F, modules as nn, optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", help="a folder of IDX files or an .npz; by default the 8 x 8 digits")
parser.add_argument("--epochs", type=int, help="by default enough for 6,000 steps")
parser.add_argument("--width", type=int, default=32, help="the channels of the narrowest hidden layer")
parser.add_argument("--device", help='"cpu" or "cuda"; by default the GPU if there is one')
parser.add_argument("--checkpoint", help="a file to save after each epoch, and to resume from if it exists")
parser.add_argument("--output", default="gan.png", help="where the picture goes")
args = parser.parse_args()

if args.device:
    md.set_device(args.device)
md.seed(0)

images = md.tensor(data.as_images(data.load(args.data).x_train), "float32")
images = 2 * (images - images.min()) / (images.max() - images.min()) - 1  # The range of tanh.
images = F.pad(images, (0, -images.shape[3] % 4, 0, -images.shape[2] % 4), value=-1)  # Each side is halved twice.
channels, height, width = images.shape[1:]
latent, narrow, wide, smallest = 32, args.width, 2 * args.width, (height // 4, width // 4)
batch_size = min(64, len(images))
batches = len(images) // batch_size
epochs = args.epochs or -(-6000 // batches)

generator = nn.Sequential(
    nn.ConvTranspose2d(latent, wide, smallest, bias=False),
    nn.BatchNorm2d(wide),
    nn.ReLU(),
    nn.ConvTranspose2d(wide, narrow, 4, stride=2, padding=1, bias=False),
    nn.BatchNorm2d(narrow),
    nn.ReLU(),
    nn.ConvTranspose2d(narrow, channels, 4, stride=2, padding=1),
    nn.Tanh(),
)
critic = nn.Sequential(  # No batch norm: the penalty needs each score to depend on its own image alone.
    nn.Conv2d(channels, narrow, 4, stride=2, padding=1),
    nn.LeakyReLU(0.2),
    nn.Conv2d(narrow, wide, 4, stride=2, padding=1),
    nn.LeakyReLU(0.2),
    nn.Conv2d(wide, 1, smallest),
    nn.Flatten(0),
)
generator_optimizer = optim.Adam(generator.parameters(), lr=2e-3, betas=(0.5, 0.99))
critic_optimizer = optim.Adam(critic.parameters(), lr=2e-3, betas=(0.5, 0.99))
average, cost = optim.EMA(generator, decay=0.99), costs.BCE()


@md.compile
def step(real):
    ones, zeros = md.ones((len(real),)), md.zeros((len(real),))
    real = real.detach().requires_grad_()
    with md.autocast("auto"):
        fake = generator(md.randn((len(real), latent, 1, 1)))
        scores = critic(real)
        critic_loss = cost(scores, ones) + cost(critic(fake.detach()), zeros)
    slopes = md.grad(scores.sum(), real, create_graph=True)
    penalty = (slopes**2).sum((1, 2, 3)).mean()  # R1: keep the critic flat at the real images.
    critic_optimizer.zero_grad()
    (critic_loss + 0.1 * penalty).backward()
    critic_optimizer.step()

    critic.requires_grad_(False)  # The generator's turn needs no gradients for the critic's weights.
    with md.autocast("auto"):
        generator_loss = cost(critic(fake), ones)
    critic.requires_grad_(True)
    generator_optimizer.zero_grad()
    generator_loss.backward()
    generator_optimizer.step()
    average.update()
    return critic_loss, generator_loss


progress = SimpleNamespace(epoch=0)
state = {
    "critic": critic,
    "critic_optimizer": critic_optimizer,
    "average": average,
    "random": md.random_state,
    "progress": progress,
}
if args.checkpoint and Path(args.checkpoint).exists():
    md.load(args.checkpoint, generator, generator_optimizer, state)

for epoch in (bar := trange(progress.epoch, epochs, unit="epoch", disable=None)):
    for rows in md.randperm(len(images))[: batches * batch_size].reshape(batches, batch_size):
        critic_loss, generator_loss = step(images[rows])
    bar.set_postfix(critic=critic_loss.item(), generator=generator_loss.item())
    progress.epoch = epoch + 1
    if args.checkpoint:
        md.save(args.checkpoint, generator, generator_optimizer, state)

with average.applied(), md.no_grad():
    samples = generator.eval()(md.randn((64, latent, 1, 1)))

figure = Figure(figsize=(7, 3.7), layout="constrained")
for axes, title, batch in zip(figure.subplots(1, 2), ("Training images", "Generated"), (images[:64], samples)):
    tiles = F.pad((batch + 1) / 2, (1, 1, 1, 1, 0, 0, 0, 64 - len(batch))).reshape(8, 8, channels, height + 2, -1)
    mosaic = tiles.permute(0, 3, 1, 4, 2).reshape(8 * (height + 2), 8 * (width + 2), channels)
    axes.imshow(mosaic.numpy(), cmap="gray_r", vmin=0, vmax=1, interpolation="nearest")
    axes.set(title=title, xticks=[], yticks=[])
figure.savefig(args.output)
print(f"Wrote {args.output}")
