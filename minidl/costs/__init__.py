"""Costs: modules that are called as `cost(prediction, target)`."""

from minidl.costs.binary import BCE, Hinge, ProbabilityBCE, SigmoidFocal
from minidl.costs.classes import NLL, CrossEntropy, Focal, MarginCrossEntropy
from minidl.costs.cost import Cost
from minidl.costs.ctc import CTC
from minidl.costs.metric import Contrastive, Triplet
from minidl.costs.partial_fc import PartialFC
from minidl.costs.regression import L1, MSE, Huber, KLDivergence, SmoothL1

__all__ = [
    "BCE",
    "CTC",
    "L1",
    "MSE",
    "NLL",
    "Contrastive",
    "Cost",
    "CrossEntropy",
    "Focal",
    "Hinge",
    "Huber",
    "KLDivergence",
    "MarginCrossEntropy",
    "PartialFC",
    "ProbabilityBCE",
    "SigmoidFocal",
    "SmoothL1",
    "Triplet",
]
