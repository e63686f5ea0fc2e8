"""What is timed. To add a workload, add an entry to WORKLOADS."""

import gzip
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer, load_svmlight_file
from sklearn.preprocessing import StandardScaler

from .job import Job


@dataclass(frozen=True)
class Workload:
    data: Callable  # returns X and y
    loss: str
    penalty: str
    lams: Callable  # of X and y; decreasing
    target: float  # the fastest peer's time over jaxerm's warm time
    first_target: float | None = None  # the same for jaxerm's first call
    folds: int = 0
    vmap: bool = False
    like: str | None = None  # to save time, race only the peer that won this cheaper workload

    def job(self):
        X, y = (np.ascontiguousarray(array, dtype=float) for array in self.data())
        fold = np.random.default_rng(0).permutation(len(y)) % max(self.folds, 1)
        return Job(X, y, self.lams(X, y), fold, self.loss, self.penalty, self.folds, self.vmap)


def l1_grid(X, y, depth=1e-3):
    return np.abs((y - y.mean()) @ X).max() / len(y) * np.geomspace(1, depth, 100)


def grid(first, last, count):
    return lambda X, y: np.geomspace(first, last, count)


def one(lam):
    return lambda X, y: np.array([lam])


@lru_cache(maxsize=1)
def tall(labels=True):
    """100,000 × 200, with neighbouring columns correlated at 0.9 and 30% of them relevant."""
    rng = np.random.default_rng(0)
    n, d, correlation = 100_000, 200, 0.9
    X = rng.standard_normal((n, d))
    for j in range(1, d):
        X[:, j] = correlation * X[:, j - 1] + np.sqrt(1 - correlation**2) * X[:, j]
    score = X @ (rng.standard_normal(d) * (rng.random(d) < 0.3))
    score *= 3 / score.std()
    classes = rng.random(n) < 1 / (1 + np.exp(-score - 0.5))
    return X, classes if labels else score + rng.standard_normal(n)


def fashion():
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    images = gzip.decompress((folder / "train-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / "train-labels-idx1-ubyte.gz").read_bytes())
    X = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784)
    return X[:20_000] / 255, np.frombuffer(labels, np.uint8, offset=8)[:20_000]


def data_file(name):
    if "JAXERM_DATA" not in os.environ:
        raise FileNotFoundError(f"set JAXERM_DATA to a folder that holds {name}")
    return Path(os.environ["JAXERM_DATA"], name)


def libsvm(name):
    X, y = load_svmlight_file(data_file(f"libsvm/{name}.gz"), zero_based=False)
    return X.toarray(), y > 0


def spambase():
    table = pd.read_csv(data_file("tabular/spambase.csv"))
    return table.drop(columns="result"), table["result"]


def california():
    table = pd.read_csv(data_file("tabular/california_housing.csv")).dropna()
    return pd.get_dummies(table.drop(columns="median_house_value")), table["median_house_value"]


@lru_cache(maxsize=1)
def flights():
    """Whether a flight arrives over 15 minutes late, from what the timetable says."""
    table = pd.read_csv(data_file("tabular/nycflights13.csv.gz")).dropna(subset="arr_delay")
    categories = ["month", "carrier", "origin"]
    known = table[["sched_dep_time", "sched_arr_time", "distance", *categories]]
    return pd.get_dummies(known, columns=categories), table["arr_delay"] > 15


def standardised(data):
    X, y = data()
    return StandardScaler().fit_transform(np.asarray(X, dtype=float)), y


L2_GRID = grid(1, 1e-6, 100)
TALL_L2 = Workload(tall, "logistic", "l2", L2_GRID, 20)
TALL_L1 = Workload(tall, "logistic", "l1", l1_grid, 20)
LASSO = Workload(partial(tall, labels=False), "squared", "l1", l1_grid, 1)
CANCER = partial(standardised, partial(load_breast_cancer, return_X_y=True))

WORKLOADS = {
    "tall-logistic-l2": replace(TALL_L2, first_target=6),
    "tall-logistic-l2-vmap": replace(TALL_L2, target=10, vmap=True, like="tall-logistic-l2"),
    "tall-logistic-l2-cv": replace(TALL_L2, folds=5, like="tall-logistic-l2"),
    "tall-logistic-l1": replace(TALL_L1, first_target=6),
    "tall-logistic-l1-cv": replace(TALL_L1, folds=5, like="tall-logistic-l1"),
    "tall-logistic-one": replace(TALL_L2, lams=one(1e-4), target=5),
    "tall-lasso": LASSO,
    "tall-lasso-cv": replace(LASSO, folds=5, target=5),
    "fashion-one": Workload(fashion, "softmax", "l2", one(1e-3), 4),
    "fashion-path": Workload(fashion, "softmax", "l2", grid(1e-1, 1e-4, 20), 5, like="fashion-one"),
    "cancer-one": Workload(CANCER, "logistic", "l2", one(1e-2), 1.5),
    "a9a-hinge-one": Workload(partial(libsvm, "a9a"), "hinge", "l2", one(1e-3), 100),
    "tall-hinge": Workload(tall, "hinge", "l2", grid(1e-1, 1e-5, 20), 10),
}
for name, raw, loss in [
    ("a9a", partial(libsvm, "a9a"), "logistic"),
    ("w8a", partial(libsvm, "w8a"), "logistic"),
    ("spambase", spambase, "logistic"),
    ("california", california, "squared"),
    ("flights", flights, "logistic"),
]:
    for form, data, depth in [("raw", raw, 1e-4), ("std", partial(standardised, raw), 1e-3)]:
        WORKLOADS[f"{name}-{form}-l2"] = Workload(data, loss, "l2", L2_GRID, 2)
        WORKLOADS[f"{name}-{form}-l1"] = Workload(
            data, loss, "l1", partial(l1_grid, depth=depth), 2
        )
