"""Fine-tune a pretrained ResNet-18 on a folder of images: a new last layer on a frozen trunk.

The weights are those of timm/resnet18.a1_in1k, or any others with torchvision's names:

    pip install huggingface_hub
    hf download timm/resnet18.a1_in1k model.safetensors --local-dir resnet18
    python examples/finetune.py --data photos --weights resnet18/model.safetensors
"""

import argparse

import minidl as md
from minidl import costs, data, models, modules as nn, optim, training

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--data", required=True, help="a subfolder of images for each class, or train and val of those")
parser.add_argument("--weights", required=True, help="a .safetensors or .h5 file of ResNet-18's ImageNet weights")
parser.add_argument("--size", type=int, default=224, help="the side to which images are scaled and cropped")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--device", help='"cpu" or "cuda"; by default the GPU if there is one')
parser.add_argument("--output", default="finetuned.h5", help="where the weights go")
parser.add_argument("--plot", help="a picture file for the confusion matrix")
args = parser.parse_args()

if args.device:
    md.set_device(args.device)
md.seed(0)

x_train, y_train, x_test, y_test = data.load(args.data, size=args.size)
x_train, x_test = (x.repeat(3 // x.shape[1], axis=1) for x in (x_train, x_test))  # Grey to RGB.
classes = data.class_names(args.data)
# The trunk expects pixels normalised as ImageNet's were.
augment = data.Augment(1 / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), flip=True, shift=x_train.shape[2] // 16)

model = models.resnet18()
md.load(args.weights, model)
model.freeze()  # No gradients, and the batch norms keep ImageNet's statistics.
model.fc = nn.Linear(model.fc.in_features, len(classes))

optimizer = optim.AdamW(model.fc.parameters(), lr=1e-2)
schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * data.count_batches(len(x_train), 32))
trainer = md.Trainer(model, costs.CrossEntropy(), optimizer, "auto", schedule, "step", metrics=["accuracy"])
trainer.fit(x_train, y_train, args.epochs, batch_size=32, augment=augment)
print(f"Test accuracy: {trainer.evaluate(x_test, y_test)['accuracy']:.2%}")

md.save(args.output, model)
print(f"Saved {args.output}. Its outputs are, in order: {', '.join(classes)}")
if args.plot:
    training.plot_confusion_matrix(y_test, trainer.predict(x_test), classes, args.plot)
