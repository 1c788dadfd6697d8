"""Optimizers, and what goes around them: schedules, clipping, loss scaling and weight averaging."""

from minidl.optim import lr_scheduler
from minidl.optim.ema import EMA
from minidl.optim.gradients import clip_grad_norm
from minidl.optim.loss_scaler import LossScaler
from minidl.optim.muon import Muon
from minidl.optim.optimizer import Optimizer
from minidl.optim.rules import SGD, SMORMS3, Adadelta, Adagrad, Adam, AdamW, Nesterov, RMSProp, RMSPropGraves

RMSprop = RMSProp

__all__ = [
    "EMA",
    "SGD",
    "SMORMS3",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "LossScaler",
    "Muon",
    "Nesterov",
    "Optimizer",
    "RMSProp",
    "RMSPropGraves",
    "RMSprop",
    "clip_grad_norm",
    "lr_scheduler",
]
