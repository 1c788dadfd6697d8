"""Whole training jobs: `Trainer`, and the metrics, callbacks, logs and plots that go with it."""

from minidl.training.callbacks import CSVLog, EarlyStopping, KeepBest, TensorBoardLog
from minidl.training.history import History, confusion_matrix, plot_confusion_matrix
from minidl.training.judging import AUC, F1, AveragePrecision, Precision, Recall, RecallAtK, TrueAcceptRate
from minidl.training.metrics import Accuracy, BinaryAccuracy, Mean
from minidl.training.run import Callback
from minidl.training.trainer import Trainer

__all__ = [
    "AUC",
    "F1",
    "Accuracy",
    "AveragePrecision",
    "BinaryAccuracy",
    "CSVLog",
    "Callback",
    "EarlyStopping",
    "History",
    "KeepBest",
    "Mean",
    "Precision",
    "Recall",
    "RecallAtK",
    "TensorBoardLog",
    "Trainer",
    "TrueAcceptRate",
    "confusion_matrix",
    "plot_confusion_matrix",
]
