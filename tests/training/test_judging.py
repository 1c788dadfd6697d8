"""The host's metrics beside scikit-learn's, and under `Trainer`."""

import numpy as np
import pytest

import minidl as md
from minidl import costs, data, modules as nn, optim, training
from minidl.training import judging

reference = pytest.importorskip("sklearn.metrics")
NAMES = ["auc", "average_precision", "precision", "recall", "f1"]


def expected(truth, scores, chosen):
    ranked = [function(truth, scores) for function in (reference.roc_auc_score, reference.average_precision_score)]
    average = "binary" if truth.ndim == 1 else "macro"
    return [*ranked, *reference.precision_recall_fscore_support(truth, chosen, average=average, zero_division=0)[:3]]


@pytest.mark.parametrize("kind", ["logit", "column", "two scores", "classes", "multi-label"])
def test_classifier_metrics_equal_scikit_learns(kind):
    generator = np.random.default_rng(0)
    scores, labels = generator.normal(size=(300, 4)).round(1), generator.integers(4, size=300)  # Rounding makes ties.
    hot, yes = np.eye(4)[labels], labels == 1
    pairs = generator.normal(size=(300, 2))
    soft = np.exp(jittered := scores + generator.normal(size=scores.shape)) / np.exp(jittered).sum(1, keepdims=True)
    given, wanted = {
        "logit": ((scores[:, 0], yes), (yes, scores[:, 0], scores[:, 0] > 0)),
        "column": ((scores[:, :1], yes * 1.0), (yes, scores[:, 0], scores[:, 0] > 0)),
        "two scores": ((pairs, yes * 1), (yes, pairs[:, 1] - pairs[:, 0], pairs.argmax(1))),
        "classes": ((jittered, labels), (hot, soft, np.eye(4)[soft.argmax(1)])),
        "multi-label": ((scores, hot), (hot, scores, scores > 0)),
    }[kind]
    assert [judging.by_name(name)(*given) for name in NAMES] == pytest.approx(expected(*wanted))


def test_embedding_metrics_equal_a_search_of_all_pairs(monkeypatch):
    monkeypatch.setattr(judging, "_BLOCK", 1000)
    generator = np.random.default_rng(0)
    labels = np.arange(120) % 15 * 1000
    embeddings = generator.normal(size=(15, 8))[labels // 1000] + generator.normal(size=(120, 8))
    cosines, same, pairs = (
        reference.pairwise.cosine_similarity(embeddings),
        labels[:, None] == labels,
        np.triu_indices(120, 1),
    )
    false, true, _ = reference.roc_curve(same[pairs], cosines[pairs], drop_intermediate=False)
    for far in (0, 1e-3, 0.1):
        assert training.TrueAcceptRate(far)(embeddings, labels) == pytest.approx(true[false <= far].max())
    nearest = np.take_along_axis(same, np.argsort(-cosines, 1)[:, 1:], 1)
    for k in (1, 5):
        assert training.RecallAtK(k)(embeddings, labels) == pytest.approx(nearest[:, :k].any(1).mean())
    assert training.RecallAtK()(np.ones((120, 8)), labels) == training.TrueAcceptRate()(np.ones((120, 8)), labels) == 0


def test_trainer_reports_them_and_each_steps_loss(device):
    x, y, x_test, y_test = data.digits()
    model, losses = nn.Sequential(nn.Flatten(), nn.Linear(64, 1)), []
    trainer = md.Trainer(model, costs.BCE(), optim.SGD(model.parameters(), lr=0.01), metrics=NAMES, accumulate=2)

    class Watch:
        def on_step_end(self, trainer):
            losses.append(trainer.step_loss)

    history = trainer.fit(x[:512], y[:512] == 3, batch_size=64, validation=(x_test, y_test == 3), callbacks=[Watch()])
    scores = trainer.predict(x_test)[:, 0]
    assert [history[f"val_{name}"][0] for name in NAMES] == pytest.approx(expected(y_test == 3, scores, scores > 0))
    assert len(set(losses)) == 4 and np.mean(losses) == pytest.approx(history["loss"][0])


def test_partial_fc_is_validated_on_unseen_identities(device):
    x, y, *_ = data.digits()
    model, head = nn.Sequential(nn.Flatten(), nn.Linear(64, 16)), costs.PartialFC(16, 6, costs.MarginCrossEntropy())
    optimizer = optim.Adam([*model.parameters(), *head.parameters()])
    trainer, best = (
        md.Trainer(model, head, optimizer, metrics=["recall@1", "tar@1e-2"]),
        training.KeepBest("val_tar@1e-2"),
    )
    history = trainer.fit(x[y < 6], y[y < 6], validation=(x[y >= 6], y[y >= 6]), callbacks=[best])
    assert list(history) == ["loss", "val_recall@1", "val_tar@1e-2"]
    assert best.best == pytest.approx(training.TrueAcceptRate(0.01)(trainer.predict(x[y >= 6]), y[y >= 6]))


def test_probabilities_mean_yes_above_a_half(device):
    trainer = md.Trainer(nn.Identity(), costs.ProbabilityBCE(), metrics=["accuracy", "precision", "recall", "auc"])
    results = trainer.evaluate([[0.1], [0.2], [0.7], [0.4], [0.9]], [0.0, 0.0, 0.0, 1.0, 1.0])
    assert [*results.values()][1:] == pytest.approx([3 / 5, 1 / 2, 1 / 2, 5 / 6])


@pytest.mark.parametrize("padding", [0, 255, -100])
def test_a_sequences_ignored_labels_are_not_judged(device, padding):
    generator = np.random.default_rng(0)
    scores, labels = generator.normal(size=(12, 4, 9)).astype(np.float32), generator.integers(1, 4, size=(12, 9))
    real = np.arange(9) < generator.integers(1, 10, size=(12, 1))
    trainer = md.Trainer(nn.Identity(), costs.CrossEntropy(ignore_index=padding), metrics=NAMES)
    results = trainer.evaluate(scores, np.where(real, labels, padding), batch_size=5)
    wanted = [judging.by_name(name)(scores.swapaxes(1, 2)[real], labels[real]) for name in NAMES]
    assert [results[name] for name in NAMES] == pytest.approx(wanted)
