"""Optimiser rules. Give one to `setup`, and apply it with `update`."""

from tinyflux.optim import schedules
from tinyflux.optim.adaptive import (
    AdaBelief,
    Adam,
    AdaMax,
    AdamW,
    AMSGrad,
    NAdam,
    OAdam,
    RAdam,
)
from tinyflux.optim.classic import SGD, AdaDelta, AdaGrad, Lion, RMSProp, Rprop
from tinyflux.optim.combinators import AccumGrad, Chain, MixedPrecision, Partition
from tinyflux.optim.descent import Descent
from tinyflux.optim.muon import Muon
from tinyflux.optim.optimiser import Optimiser
from tinyflux.optim.regularisers import ClipGrad, ClipNorm, WeightDecay
from tinyflux.optim.rule import Rule
