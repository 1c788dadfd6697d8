"""Train a small GPT on the characters of a text file, and let it write."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import minidl as md
from minidl import costs, models, optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", type=Path, help="a UTF-8 file; by default the help pages that come with Python")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--layers", type=int, default=4)
parser.add_argument("--width", type=int, default=128, help="a multiple of 32")
parser.add_argument("--context", type=int, default=64)
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--prompt", help="how the written text starts; by default as the file does")
parser.add_argument("--device", help='"cpu" or "cuda"; by default the GPU if there is one')
parser.add_argument("--output", default="gpt.h5", help="where the weights go")
args = parser.parse_args()

if args.device:
    md.set_device(args.device)
md.seed(0)

try:
    text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n".join(topics.values())
except (OSError, UnicodeError) as error:
    parser.error(f"Cannot read {args.text} as UTF-8 text: {error}")
if "\0" in text or len(text) < 10 * (args.context + 1):
    parser.error(f"The text must be UTF-8, of at least {10 * (args.context + 1)} characters for this --context.")
alphabet, prompt = sorted(set(text)), args.prompt or text[:16]
if unknown := set(prompt) - set(alphabet):
    parser.error(f"The prompt has characters that the text lacks: {sorted(unknown)}")
numbers = {character: number for number, character in enumerate(alphabet)}
tokens = md.tensor(np.array([numbers[character] for character in text]))
training, held_out = tokens[: len(text) * 9 // 10], tokens[len(text) * 9 // 10 :]

model = models.gpt2(args.layers, args.width, args.width // 32, len(alphabet), args.context, dropout=0.0)
optimizer, cost = optim.AdamW(model.parameters()), costs.CrossEntropy()
schedule = optim.lr_scheduler.OneCycleLR(optimizer, max_lr=3e-3, total_steps=args.steps)


def loss_on(source):
    """The loss on a batch of passages, which are drawn on the device."""
    passages = source[md.randint(0, len(source) - args.context, (args.batch_size, 1)) + md.arange(args.context + 1)]
    with md.autocast("auto"):
        return cost(model(passages[:, :-1]).flatten(0, 1), passages[:, 1:].flatten())


@md.compile
def step():
    optimizer.zero_grad()
    loss = loss_on(training)
    loss.backward()
    optimizer.step()
    return loss


for number in range(1, args.steps + 1):
    loss = step()
    schedule.step()
    if number % 100 == 0:
        print(f"Step {number}: loss {loss.item():.3f}")

with md.no_grad():
    print(f"Held-out loss: {np.mean([loss_on(held_out).item() for _ in range(10)]):.3f}")
md.save(args.output, model)
written = model.generate(md.tensor([[numbers[character] for character in prompt]]), 300, temperature=0.8)
print("".join(alphabet[token] for token in written[0].tolist()))
