"""Losses on how far predicted regions overlap the true ones, for segmentation."""

from tinyflux.core.tensor import Tensor, TensorLike
from tinyflux.losses.common import check_range, paired, reduced


def _total(x: Tensor) -> Tensor:
    """The sum over each sample. A vector is one sample."""
    return x.sum(tuple(range(1, x.ndim)) if x.ndim > 1 else None)


def dice(
    prediction: TensorLike, target: TensorLike, reduction: str = "mean", *, smooth: float = 1.0
) -> Tensor:
    """`1 - (2 sum(p * t) + smooth) / (sum(p**2) + sum(t**2) + smooth)` for each sample.

    The prediction holds probabilities. The sums are over all axes but the first, the batch; a
    vector is one sample.
    """
    p, t = paired("dice", prediction, target)
    smooth = check_range("dice", "smooth", smooth)
    score = (2 * _total(p * t) + smooth) / (_total(p * p + t * t) + smooth)
    return reduced("dice", 1 - score, reduction)


def tversky(
    prediction: TensorLike,
    target: TensorLike,
    reduction: str = "mean",
    *,
    beta: float = 0.7,
    smooth: float = 1.0,
) -> Tensor:
    """`1 - (TP + smooth) / (TP + (1 - beta) FP + beta FN + smooth)` for each sample, as in `dice`.

    TP, FP and FN are the soft counts of true positives, false positives and false negatives.
    """
    p, t = paired("tversky", prediction, target)
    beta, smooth = check_range("tversky", "beta", beta, 1), check_range("tversky", "smooth", smooth)
    score = (_total(p * t) + smooth) / (_total((1 - beta) * p + beta * t) + smooth)
    return reduced("tversky", 1 - score, reduction)
