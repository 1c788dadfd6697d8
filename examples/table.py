"""From a CSV file with a rare class to an ONNX file that gives each class's probability."""

import argparse
import functools
import sys
import unicodedata

import numpy as np
import onnxruntime
import pandas as pd

import minidl as md
from minidl import costs, data, modules as nn, optim, training

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", help="a CSV file whose first row names the columns; by default made-up payments")
parser.add_argument("--target", help="the column of classes; by default the last")
parser.add_argument("--drop", nargs="*", default=[], help="columns to leave out, such as names, IDs and dates")
parser.add_argument("--decimal", choices=[".", ","], help="the decimal mark; by default a point")
parser.add_argument("--encoding", default="utf-8-sig", help="such as cp1252 or utf-16")
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--output", default="table.onnx")
parser.add_argument("--device", help='"cpu" or "cuda"; by default the GPU if there is one')
args = parser.parse_args()
if args.device:
    md.set_device(args.device)
MOST_CATEGORIES = 50


def make_payments(path, rows=4000):
    generator = np.random.default_rng(0)
    amount, hour = generator.lognormal(3, 0.8, rows), generator.integers(24, size=rows)
    distance, channel = generator.exponential(20, rows), generator.choice(["shop", "web", "phone"], rows)
    risk = 2 * np.log(amount) + distance / 12 + 3 * (hour < 5) + 2 * (channel == "web") + generator.normal(size=rows)
    columns = {"amount": amount, "hour": hour, "distance": distance, "channel": channel}
    pd.DataFrame(columns | {"status": np.where(risk > 14, "fraud", "fine")}).round(2).to_csv(path, index=False)
    return path


def read_table(path):
    """Every cell as text, in rows that are numbered as the file's lines; and the separator."""
    options = {"dtype": str, "header": None, "keep_default_na": False, "skip_blank_lines": False}
    read = functools.partial(pd.read_csv, path, encoding=args.encoding, **options)
    try:
        separator = max(";\t|,", key=lambda mark: read(sep=mark, nrows=1).shape[1])
        cells = read(sep=separator)
    except UnicodeError:
        sys.exit(f"{path} is not {args.encoding} text. Save it as CSV UTF-8, or pass --encoding.")
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read {path}: {str(error).strip()}. Its first line must name every column.")
    cells = cells.map(lambda text: unicodedata.normalize("NFKC", text).strip()).set_axis(cells.index + 1)
    cells = cells.loc[(cells != "").any(axis=1), (cells != "").any()]
    names = cells.iloc[0]
    if (names == "").any() or names.duplicated().any() or pd.to_numeric(names, errors="coerce").notna().any():
        sys.exit(f"The first line of {path} must give each column its own name, but has {names.tolist()}.")
    return cells.iloc[1:].set_axis(names.tolist(), axis=1), separator


def refuse(column, bad, advice):
    if bad.any():
        sys.exit(f"In line {bad.idxmax()}, the column {column.name!r} has {column[bad].iloc[0]!r}. {advice}")


def as_categories(column):
    refuse(column, column == "", "Fill the cell, or remove the row.")
    spellings = column.groupby(column.str.casefold()).transform("first")
    refuse(column, column != spellings, "An earlier row has that in another case. Spell them alike.")
    if column.nunique() > MOST_CATEGORIES:
        sys.exit(
            f"The column {column.name!r} has {column.nunique()} values, too many for classes. See --drop and --target."
        )
    return column


def as_features(column):
    """Numbers as they are, and text as a column of 0 and 1 for each of its values."""
    if column.str.contains(r"^\W*\d").mean() < 0.5:
        for line, text in as_categories(column).drop_duplicates(keep=False).items():
            print(f"Only line {line} has {text!r} in the column {column.name!r}. Is it mistyped?", file=sys.stderr)
        return pd.get_dummies(column, prefix=column.name, prefix_sep="=")
    if not args.decimal and separator != "," and column.str.fullmatch(r"0|-?[1-9]\d{0,2}(\.\d{3})?").all():
        refuse(column, column.str.contains(".", regex=False), "If that point is no thousands mark, pass --decimal .")
    swapped = column.str.translate(str.maketrans(",.", ".,")) if args.decimal == "," else column
    numbers = pd.to_numeric(swapped.str.replace("\N{MINUS SIGN}", "-"), errors="coerce").astype(float)
    refuse(
        column, ~np.isfinite(numbers), "Write a plain number with the mark that --decimal gives, or --drop the column."
    )
    return numbers


table, separator = read_table(args.data or make_payments("payments.csv"))
target = args.target or table.columns[-1]
if missing := {target, *args.drop} - {*table}:
    sys.exit(f"There is no column {min(missing)!r}. The columns are {[*table]}.")
if not (names := [name for name in table if name not in (target, *args.drop)]):
    sys.exit(f"There is no column to learn {target!r} from. The first line must name the columns.")
x = pd.concat([as_features(table[name]) for name in names], axis=1).astype("float32")
labels = as_categories(table[target])
refuse(labels, labels.map(labels.value_counts()) < 5, "A class needs five rows. Correct or remove the row.")
classes = labels.value_counts().index.tolist()  # The commonest first: of two classes, metrics judge the second.
if len(classes) < 2:
    sys.exit(f"The column {target!r} needs two classes or more, but has {classes}. Name another with --target.")
y = labels.map(classes.index).to_numpy(int)

# A fifth of each class chooses the epoch, and another fifth judges the result.
fold = labels.sample(frac=1, random_state=0).groupby(labels).cumcount().sort_index().to_numpy() % 5
train, validation, test = ((x[rows], y[rows]) for rows in (fold > 1, fold == 1, fold == 0))
md.seed(0)
model = nn.Sequential(nn.Linear(x.shape[1], 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, len(classes)))
scaling = data.Augment(mean=train[0].mean(), std=train[0].std().replace(0, 1))
metrics = ["auc", "average_precision", "precision", "recall", "f1"]
trainer = md.Trainer(model, costs.CrossEntropy(), optim.AdamW(model.parameters(), lr=3e-3), metrics=metrics)
options = {"sampler": data.ClassBalanced(), "callbacks": [training.EarlyStopping("val_average_precision", patience=5)]}
trainer.fit(*train, epochs=args.epochs, batch_size=64, validation=validation, augment=scaling, **options)

# Training saw every class equally often, so the scores lack the classes' real shares.
with md.no_grad():
    model[-1].bias += md.tensor(np.log(np.bincount(train[1]) / len(train[1])), "float32")
print(f"{len(x)} rows, by {target!r}: " + ", ".join(f"{count} {name}" for name, count in labels.value_counts().items()))
print("Test: " + ", ".join(f"{name} {value:.3f}" for name, value in trainer.evaluate(*test).items()))

deployed = nn.Sequential(model, nn.Softmax(1))
md.onnx.export(args.output, deployed, x[:1], augment=scaling, classes=classes)
(theirs,) = onnxruntime.InferenceSession(args.output).run(None, {"input": test[0].to_numpy()})
np.testing.assert_allclose(theirs, md.Trainer(deployed).predict(test[0], augment=scaling), atol=1e-3)
print(f"Under ONNX Runtime {args.output} gives the same probabilities, from {x.shape[1]} columns.")
