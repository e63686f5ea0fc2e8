"""One workload's arrays, as every entrant receives them, and the objective that judges them all."""

import json
from dataclasses import dataclass

import numpy as np

ARRAYS = ("X", "y", "lams", "fold")


@dataclass(frozen=True)
class Job:
    """A path is an array of shape (λ, d + 1, outputs), with the intercept last."""

    X: np.ndarray
    y: np.ndarray
    lams: np.ndarray
    fold: np.ndarray  # the fold that holds out each row
    loss: str
    penalty: str
    folds: int
    vmap: bool

    def save(self, folder):
        """Write bare float64 files, which R reads as easily as any NumPy does."""
        for name in ARRAYS:
            np.asarray(getattr(self, name), dtype=float).tofile(folder / name)
        settings = {name: value for name, value in vars(self).items() if name not in ARRAYS}
        (folder / "settings").write_text(json.dumps(settings))

    @classmethod
    def load(cls, folder, order):
        X, y, lams, fold = (np.fromfile(folder / name) for name in ARRAYS)
        X = np.asarray(X.reshape(len(y), -1), order=order)
        return cls(X, y, lams, fold, **json.loads((folder / "settings").read_text()))

    def splits(self):
        held_out = [self.fold == k for k in range(self.folds)]
        return [(np.flatnonzero(~test), np.flatnonzero(test)) for test in held_out]

    def risk(self, path, rows):
        """The mean loss on those rows, at each λ."""
        coef, intercept = np.concatenate(path[:, :-1], axis=1), path[:, -1]
        total = 0
        for block in np.array_split(rows, len(rows) // 1000 + 1):
            z = (self.X[block] @ coef).reshape(-1, *intercept.shape) + intercept
            total += LOSSES[self.loss](z, self.y[block, None, None]).sum(axis=(0, 2))
        return total / len(rows)

    def objectives(self, paths):
        """The objective at each λ of the full-data path, then of each fold's path."""
        rows = [np.arange(len(self.y)), *(train for train, _ in self.splits())]
        risks = np.array([self.risk(*pair) for pair in zip(paths, rows, strict=True)])
        coef = paths[:, :, :-1]
        penalty = np.abs(coef) if self.penalty == "l1" else coef**2 / 2
        return risks + self.lams[: paths.shape[1]] * penalty.sum(axis=(2, 3))


def softmax(z, y):
    z = z - z.max(axis=2, keepdims=True)
    return np.log(np.exp(z).sum(axis=2, keepdims=True)) - np.take_along_axis(z, y.astype(int), 2)


LOSSES = {
    "squared": lambda z, y: (z - y) ** 2 / 2,
    "logistic": lambda z, y: np.log1p(np.exp(-np.abs(z))) + np.maximum(z, 0) - y * z,
    "hinge": lambda z, y: np.maximum(1 - (2 * y - 1) * z, 0),
    "softmax": softmax,
}
