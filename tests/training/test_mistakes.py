"""Bad input is named before the first step, and a run that diverges stops without harming its checkpoint."""

import numpy as np
import pandas as pd
import pytest
from jobs import At, Tempered, assert_same_weights, blobs, contents, mlp, trainer_of
from scipy import sparse

import minidl as md
from minidl import costs, modules as nn, optim

X, Y = blobs()
FRAME = pd.DataFrame(X, columns=list("abcdef"))


def changed(array, place, value):
    array = array.astype(np.result_type(array, np.asarray(value)))
    array[place] = value
    return array


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": Y[:-1]}, "x has 50, y has 49"),
        ({"x": changed(X, (41, 2), np.nan)}, r"x\[41, 2\] is NaN"),
        ({"x": changed(X, (3, 0), 1e300)}, "beyond float32"),
        ({"x": pd.DataFrame({"a": [1, None], "b": [True, False]}), "y": [0, 1]}, "NaN"),
        ({"x": FRAME.assign(c=np.nan)}, r"x\[0, 2\], in the column 'c', is NaN"),
        ({"x": FRAME.assign(c=pd.array([*Y[1:], None], "Int64"))}, r"x\[49, 2\], in the column 'c', is <NA>"),
        ({"x": FRAME.assign(c="1")}, "text.*in the column 'c', is '1'"),
        ({"x": FRAME.assign(c=pd.Timestamp(0))}, "in the column 'c', is Timestamp"),
        ({"x": FRAME, "validation": (FRAME[list("bacdef")], Y)}, "in training their order is"),
        ({"x": np.ma.masked_greater(X, 1)}, "masked values"),
        ({"x": sparse.csr_matrix(X)}, "toarray"),
        ({"y": tuple(Y)}, "y is a tuple of single values"),
        ({"x": tuple(X)}, r"x\[5\] has 6, \.\.\., y has 50.*tuple stands for several arrays"),
        ({"x": list(zip(X, Y)), "y": None}, "gives single samples"),
        ({"x": [[1.0, 2.0], [1.0]], "y": [0, 1]}, "differ in shape"),
        ({"x": X[:0], "y": Y[:0]}, "empty"),
        ({"x": "train.npz"}, "data.load"),
        ({"y": np.array(["cat", "dog", "cow"])[Y]}, "y holds text"),
        ({"y": pd.Series(["cat"] * 50, dtype="category")}, "y holds text"),
        ({"y": changed(Y, 49, 3)}, r"label 3, .* \[0, 3\)"),
        ({"y": changed(Y, 49, -1)}, "label -1"),
        ({"y": changed(Y, 49, 0.5)}, "label 0.5"),
        ({"y": None}, "needs targets"),
        ({"validation": (X, Y + 1)}, "validation y holds the label 3"),
        ({"validation": (X, Y[:5])}, "In validation.*y has 5"),
        ({"validation": (X[:, :5], Y)}, r"(?s)Linear\(6, 8\) needs.*first batch of validation"),
        ({"validation": X}, "(?s)needs targets.*first batch of validation"),
        ({"checkpoint": True}, "must be a path"),
        ({"validation": 0.2}, "In validation"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 51, "drop_last": True}, "leaves no batch"),
        ({"epochs": 1.5}, "epochs"),
        ({"resume": True}, "checkpoint=path"),
        ({"checkpoint": "run.safetensors"}, "only weights"),
        ({"callbacks": [print]}, "on_epoch_end"),
        ({"augment": "flip"}, "Augment"),
        ({"x": iter([(X, Y)]), "y": None, "epochs": 2}, "used up"),
        ({"x": list, "y": None}, "no batches"),
    ],
)
def test_bad_input_is_named_before_the_first_step(arguments, message):
    trainer = trainer_of()
    with pytest.raises((ValueError, TypeError), match=message):
        trainer.fit(**{"x": X, "y": Y, "batch_size": 5, **arguments})
    assert_same_weights(trainer.model, mlp())


def test_a_frame_with_the_training_columns_in_another_order_is_refused():
    trainer = trainer_of()
    trainer.fit(FRAME, Y)
    with pytest.raises(ValueError, match="their order is"):
        trainer.predict(FRAME[list("fedcba")])
    np.testing.assert_array_equal(trainer.predict(pd.DataFrame(X)), trainer.predict(FRAME))


def test_labels_are_checked_again_in_a_second_fit_and_for_binary_costs(device):
    trainer = trainer_of(lr=0)
    trainer.fit(X, Y)
    with pytest.raises(ValueError, match="y holds the label 7"):
        trainer.fit(X, changed(Y, 9, 7))
    trainer.fit(X, Y)
    with pytest.raises(ValueError, match="label 2, but BCE needs 0 to 1"):
        trainer_of(mlp(classes=1), costs.BCE()).fit(X, Y)


def test_a_bad_label_in_a_stream_is_raised_with_the_weights_untouched(device):
    trainer = trainer_of()
    with pytest.raises(ValueError, match="label 3"):
        trainer.fit([(X, Y + 1), (X, Y)])
    assert_same_weights(trainer.model, mlp())
    assert trainer.fit(X, Y, epochs=2)["loss"][1] < trainer.history["loss"][0]


def test_parts_that_do_not_belong_together_are_refused():
    model = mlp()
    cost, optimizer = costs.CrossEntropy(), optim.SGD(model.parameters())
    schedule, plateau = optim.lr_scheduler.StepLR(optimizer, 1), optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    for options, message in [
        ({"scheduler": schedule}, "schedule_every"),
        ({"scheduler": plateau, "schedule_every": "step"}, "ReduceLROnPlateau"),
        ({"scheduler": schedule, "schedule_every": "step", "optimizer": optim.SGD(model.parameters())}, "another"),
        ({"precision": "half"}, "bfloat16"),
        ({"metrics": ["f2"]}, "no metric 'f2'"),
        ({"metrics": ["accuracy", "accuracy"]}, "different names"),
        ({"accumulate": 0}, "accumulate"),
        ({"max_grad_norm": -1}, "max_grad_norm"),
        ({"cost": costs.CrossEntropy}, "needs a cost"),
        ({"cost": optimizer, "optimizer": cost}, "needs a cost"),
        ({"cost": costs.CrossEntropy(reduction="none")}, "one number"),
        ({"optimizer": None}, "needs an optimizer"),
        ({"optimizer": optim.SGD(mlp().parameters())}, "none of this model's"),
        ({"group": 2}, "Group"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            md.Trainer(**{"model": model, "cost": cost, "optimizer": optimizer, **options}).fit(X, Y)
    with pytest.warns(UserWarning, match="lacks the parameters of Tempered"):
        md.Trainer(model, Tempered(), optimizer).fit(X, Y)


@pytest.mark.parametrize(
    ("step", "spoiled", "message"),
    [(12, "1.weight", "loss became NaN"), (15, "1.weight", "weights 1.weight"), (12, "2.running_var", "running_var")],
)
def test_nan_stops_the_run_by_epoch_and_spares_the_checkpoint(device, tmp_path, step, spoiled, message):
    trainer, path, good = trainer_of(mlp(nn.BatchNorm1d(8))), tmp_path / "run.h5", {}

    def spoil(trainer):
        good.update(contents(path))
        trainer.model.state_dict()[spoiled].copy_(np.nan)

    with pytest.raises(FloatingPointError, match=f"{message}.* in epoch 3"):
        trainer.fit(X, Y, epochs=5, batch_size=10, checkpoint=path, callbacks=[At(step, spoil)])
    assert contents(path) == good
    assert len(trainer.history["loss"]) == 2


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_nan_gradient_under_a_finite_loss_stops_the_run(device, precision):
    class Kinked(md.Trainer):
        def loss(self, x, y):
            return super().loss(x, y) + md.sqrt(self.model[1].bias * 0).sum()

    trainer = trainer_of(kind=Kinked, precision=precision)
    with pytest.raises(FloatingPointError, match="gradient became NaN"):
        trainer.fit(X, Y, epochs=50, batch_size=50)
    assert len(trainer_of().fit(X, Y)["loss"]) == 1


def test_a_buffer_that_is_infinite_on_purpose_stops_nothing(tmp_path):
    model = mlp()
    model.register_buffer("mask", md.tensor([0, -np.inf]))
    trainer_of(model).fit(X, Y, checkpoint=tmp_path / "run.h5")
    assert md.load(tmp_path / "run.h5")["mask"][1] == -np.inf
