"""Seeded data with the features that trouble solvers."""

import numpy as np

KINDS = [
    "plain",
    "correlated",
    "raw units",
    "heavy tails",
    "rare columns",
    "duplicates",
    "one-hot",
    "rare class",
    "sentinel",
]


def awkward(kind, loss, rows, columns, seed):
    """X and y, with the score that made y taken before the columns were distorted."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, columns))
    if kind == "correlated":
        rotation = np.linalg.qr(random.normal(size=(columns, columns)))[0]
        X = X * np.geomspace(1, 1e-4, columns) @ rotation
    elif kind == "heavy tails":
        X = np.exp(1.5 * X) * (random.random(X.shape) < 0.5)
    elif kind == "rare columns":
        X = 1.0 * (random.random(X.shape) < np.geomspace(0.5, 1.5 / rows, columns))
    elif kind == "duplicates":
        X[:, 1::3] = X[:, 0:-1:3]
        X[1::2] = X[:-1:2]
    elif kind == "one-hot":
        shares = np.geomspace(1, 0.01, columns - 2)
        X[:, 2:] = np.eye(columns - 2)[random.choice(columns - 2, rows, p=shares / shares.sum())]
    z = X @ (random.normal(size=(columns, 3)) * (random.random((columns, 1)) < 0.7))
    z = 2 * (z - z.mean(0)) / (z.std(0) + 1e-300) + random.logistic(size=z.shape)
    if loss == "softmax":
        y = (z - [0, 0, 7 * (kind == "rare class")]).argmax(1)
        y[:3] = 0, 1, 2
    elif loss != "squared":
        y = 1 * (z[:, 0] > np.quantile(z[:, 0], 1 - 8 / rows if kind == "rare class" else 0.5))
    else:
        y = z[:, 0]
    if kind == "raw units":
        X = (X + 10.0 ** random.integers(0, 5, columns)) * 10.0 ** random.integers(-4, 5, columns)
    elif kind == "sentinel":
        X[random.integers(rows), 0] = 99_999_999
    return X, y
