"""What ERM over a finite class guarantees, with probability at least 1 − δ."""

import math
from collections.abc import Callable

from jaxerm.theory.inputs import count, positive


def finite_class_bound(n_hypotheses: int, n_samples: int, delta: float) -> float:
    """(log|H| + log(1/δ))/n, a bound on the ERM's expected zero-one loss.

    It holds only if some hypothesis never errs. A value of 1 or more says nothing.

    >>> round(finite_class_bound(2**1000, 100_000, 0.05), 5)
    0.00696
    """
    return _log_ratio(n_hypotheses, delta) / count(n_samples, "n_samples")


def hoeffding_bound(n_hypotheses: int, n_samples: int, delta: float) -> float:
    """√(2·log(2|H|/δ)/n), a bound on L(ĥ) − min L for any class and any loss in [0, 1]."""
    log_ratio = math.log(2) + _log_ratio(n_hypotheses, delta)
    return math.sqrt(2 * log_ratio / count(n_samples, "n_samples"))


def finite_class_sample_size(n_hypotheses: int, epsilon: float, delta: float) -> int:
    """The fewest samples for which `finite_class_bound` is at most `epsilon`."""
    return _fewest(lambda n: finite_class_bound(n_hypotheses, n, delta), epsilon)


def hoeffding_sample_size(n_hypotheses: int, epsilon: float, delta: float) -> int:
    """The fewest samples for which `hoeffding_bound` is at most `epsilon`."""
    return _fewest(lambda n: hoeffding_bound(n_hypotheses, n, delta), epsilon)


def _log_ratio(n_hypotheses: int, delta: float) -> float:
    # `math.log` takes integers of any size; |H|/δ would overflow.
    return math.log(count(n_hypotheses, "n_hypotheses")) - math.log(positive(delta, "delta", 1))


def _fewest(bound: Callable[[int], float], epsilon: float) -> int:
    """Bisect, because rounding up the inverted formula can land one off."""
    epsilon, too_few, enough = positive(epsilon, "epsilon"), 0, 2**1000
    if bound(enough) > epsilon:
        raise ValueError(f"epsilon is {epsilon}, which takes over 2**1000 samples. Raise it.")
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if bound(middle) <= epsilon else (middle, enough)
    return enough
