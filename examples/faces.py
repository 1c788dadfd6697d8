"""From a folder of identities to an ONNX file of their embedding, which is verified on people it has never seen."""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageDraw

import minidl as md
from minidl import costs, data, models, optim, training

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", help="a folder with a subfolder for each person; by default cartoons, drawn now")
parser.add_argument("--people", type=int, default=150, help="how many cartoon people to draw")
parser.add_argument("--model", choices=["small", "iresnet18", "iresnet50", "iresnet100"], default="small")
parser.add_argument("--size", type=int, default=32, help="the images' side; published models take 112")
parser.add_argument("--epochs", type=int, default=12)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--cache", help="a folder that keeps the decoded pixels")
parser.add_argument("--workers", type=int, help="the processes that decode; by default one for each core")
parser.add_argument("--skip-unreadable", action="store_true", help="leave out damaged files, with a warning")
parser.add_argument("--checkpoint", default="faces.h5", help="the run continues from this file if it exists")
parser.add_argument("--output", default="faces.onnx")
parser.add_argument("--device", help='"cpu" or "cuda"; by default the GPU if there is one')
args = parser.parse_args()
if args.device:
    md.set_device(args.device)


def draw_people(folder, people, photos=16):
    """A person is three colours and a few proportions. Each photo has its own background, light and pose."""
    for person in range(people):
        generator, place = np.random.default_rng(person), folder / f"person{person:04}"
        place.mkdir(parents=True, exist_ok=True)
        colours, (wide, fringe, apart, mouth) = generator.uniform(30, 220, (3, 3)), generator.uniform(size=4)
        for photo in range(photos):
            skin, hair, eyes = (tuple(one) for one in (colours * generator.uniform(0.8, 1.15)).astype(int).tolist())
            background = tuple(generator.integers(256, size=3).tolist())
            pen = ImageDraw.Draw(image := Image.new("RGB", (64, 64), background))
            pen.ellipse(head := (14 - 8 * wide, 6, 50 + 8 * wide, 60), skin)
            pen.chord(head, 190 + 30 * fringe, 350 - 30 * fringe, hair)
            for side in (-1, 1):
                pen.circle((32 + side * (6 + 7 * apart), 34), 4, eyes)
            pen.line((27 - 7 * mouth, 48, 37 + 7 * mouth, 48), "black", 2)
            turn, *shift = generator.uniform(-1, 1, 3).tolist()
            image = image.rotate(15 * turn, translate=[4 * one for one in shift], fillcolor=background)
            if not (path := place / f"{photo}.jpg").exists():
                image.save(path)
    return folder


folder = args.data or draw_people(Path(f"cartoons{args.people}"), args.people)
faces = data.ImageFolder(
    folder, args.size, cache=args.cache, workers=args.workers, skip_unreadable=args.skip_unreadable
)
if len(faces.classes) < 4:
    parser.error(f"{folder} has {len(faces.classes)} people, but training and verification need two each.")
known = len(faces.classes) - min(max(len(faces.classes) // 5, 2), 200)  # Verification compares all pairs of photos.
seen, unseen = faces.subset(faces.labels < known), faces.subset(faces.labels >= known)
if len(unseen) == len({*unseen.labels}):
    parser.error(f"Verification takes the people from {faces.classes[known]} on, and none of them has two photos.")
if Path(args.checkpoint).exists():
    print(f"Continuing from {args.checkpoint}. For other data or settings, remove it or name another --checkpoint.")

md.seed(0)
small = args.model == "small"
model = (
    models.IResNet((1, 1, 1, 1), 64, size=args.size, width=8) if small else getattr(models, args.model)(size=args.size)
)
margin = costs.MarginCrossEntropy(margin2=0.3 if small else 0.5, scale=16 if small else 64, monotonic=True)
head = costs.PartialFC(model.fc.out_features, known, margin, sample_rate=1.0 if known < 10_000 else 0.2)
optimizer = optim.AdamW([*model.parameters(), *head.parameters()], weight_decay=0.05)
steps = args.epochs * data.count_batches(len(seen), args.batch_size)
schedule = optim.lr_scheduler.OneCycleLR(optimizer, max_lr=1e-2 if small else 1e-3, total_steps=steps)
augment = data.Augment(1 / 255, 0.5, 0.5, flip=True, crop=(0.8, 1), rotate=10, brightness=0.2, contrast=0.2)
accepts = training.TrueAcceptRate(far=1e-3)


class Report(training.Callback):
    def on_epoch_end(self, trainer, logs):
        print(f"Epoch {trainer.epoch:2}: " + ", ".join(f"{name} {value:.3f}" for name, value in logs.items()))


trainer = md.Trainer(model, head, optimizer, "auto", schedule, "step", metrics=["recall@1", accepts])
options = {"checkpoint": args.checkpoint, "resume": True, "callbacks": [Report()], "progress": False}
trainer.fit(seen, epochs=args.epochs, batch_size=args.batch_size, validation=unseen, augment=augment, **options)
results = trainer.evaluate(unseen)
print(f"On {len(faces.classes) - known} people who were not trained on:\n  Recall@1: {results['recall@1']:.1%}")
print(f"  True accepts at 0.1% false ones: {results[accepts.name]:.1%}, above the cosine {accepts.threshold:.3f}")

# The file takes 8-bit pixels as they are, and normalises them itself.
pixels = np.stack([unseen[number][0] for number in range(min(len(unseen), 32))])
md.onnx.export(args.output, model, pixels[:1], augment=augment, input_names=["pixels"], output_names=["embedding"])
(theirs,) = onnxruntime.InferenceSession(args.output).run(None, {"pixels": pixels})
ours = md.Trainer(model).predict(pixels, augment=augment)
np.testing.assert_allclose(theirs, ours, atol=1e-3 * abs(ours).max())
print(f"Under ONNX Runtime {args.output} gives the same embeddings, to {abs(theirs - ours).max():.0e}.")
