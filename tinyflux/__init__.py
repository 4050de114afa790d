"""Deep learning in NumPy style, with right gradients through any in-place write."""

from tinyflux import init, losses, nn, optim
from tinyflux.backend.cpu import get_num_threads, set_num_threads
from tinyflux.backend.discovery import devices, empty_cache, memory_stats, synchronize
from tinyflux.compiler.compiled import CompileError, CompileWarning, compile
from tinyflux.core.dtypes import (
    bfloat16,
    bool,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
)
from tinyflux.core.tensor import Tensor
from tinyflux.data import DataLoader
from tinyflux.io.checkpoints import load, loadmodel, save
from tinyflux.io.limits import CheckpointError
from tinyflux.ops import methods, random
from tinyflux.ops.arithmetic import (
    absolute,
    add,
    copysign,
    divide,
    floor_divide,
    fmod,
    maximum,
    minimum,
    multiply,
    negative,
    nextafter,
    positive,
    power,
    reciprocal,
    remainder,
    sign,
    square,
    subtract,
)
from tinyflux.ops.conversion import asarray, ascontiguousarray, astype, copy, tensor
from tinyflux.ops.creation import (
    arange,
    empty,
    empty_like,
    full,
    full_like,
    ones,
    ones_like,
    zeros,
    zeros_like,
)
from tinyflux.ops.joining import concatenate, stack
from tinyflux.ops.logic import (
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    equal,
    greater,
    greater_equal,
    invert,
    isfinite,
    isinf,
    isnan,
    left_shift,
    less,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    not_equal,
    right_shift,
    where,
)
from tinyflux.ops.products import matmul
from tinyflux.ops.reductions import all, any, argmax, argmin, max, mean, min, prod, sum
from tinyflux.ops.transcendental import (
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctan2,
    arctanh,
    cos,
    cosh,
    erf,
    exp,
    expm1,
    hypot,
    log,
    log1p,
    log2,
    log10,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
)
from tinyflux.ops.views import (
    broadcast_to,
    diagonal,
    expand_dims,
    flip,
    moveaxis,
    ravel,
    reshape,
    squeeze,
    swapaxes,
    transpose,
)
from tinyflux.optim.optimiser import adjust, scale_loss, setup, update
from tinyflux.transforms.annotations import Active, Const, Duplicated, make_zero
from tinyflux.transforms.checking import check_gradients
from tinyflux.transforms.enzyme import (
    Forward,
    ForwardWithPrimal,
    Reverse,
    ReverseWithPrimal,
    autodiff,
)
from tinyflux.transforms.forward import hessian, hvp, jacobian, jvp
from tinyflux.transforms.recomputation import checkpoint
from tinyflux.transforms.reverse import Tape, gradient, vjp, withgradient
from tinyflux.tree import pickling
from tinyflux.tree.mapping import destructure, fmap, parameters, state, stop_gradient, tree_equal
from tinyflux.tree.modes import automode, freeze, testmode, thaw, trainmode

__version__ = "0.1.0"
