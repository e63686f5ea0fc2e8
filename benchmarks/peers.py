"""The other solvers. To add one, write its `setup` and list it in PEERS.

`setup(job)` is not timed: it imports the package and returns `fit(X, y, lams, tol)`, which is timed
and returns the coefficients and intercepts, each with a leading λ axis.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np


@dataclass(frozen=True)
class Peer:
    setup: Callable | None  # None for glmnet, which has its own worker in glmnet.R
    solves: tuple[str, ...]  # patterns of "loss penalty sweep" or "loss penalty one"
    loosest: float  # the top of its ladder of tolerances
    package: str = "scikit-learn"
    order: str = "C"


def sklearn_logistic(job, solver):
    from sklearn import config_context
    from sklearn.linear_model import LogisticRegression

    @config_context(assume_finite=True, skip_parameter_validation=True)
    def fit(X, y, lams, tol):
        model = LogisticRegression(
            solver=solver,
            l1_ratio=float(job.penalty == "l1"),
            tol=tol,
            max_iter=10_000 if solver == "lbfgs" else 200,
            warm_start=True,
        )
        labels, coef, intercept = y.astype(np.int8), [], []
        for lam in lams:
            model.alpha = lam * len(y)
            model.fit(X, labels)
            coef.append(model.coef_.T.copy())
            intercept.append(np.copy(model.intercept_))
        return np.array(coef), np.array(intercept)

    return fit


def sklearn_gram(job, solver):
    """Least squares from one Gram matrix, centred without a copy of X."""
    from sklearn import config_context
    from sklearn.linear_model import lars_path_gram, lasso_path, ridge_regression

    @config_context(assume_finite=True, skip_parameter_validation=True)
    def fit(X, y, lams, tol):
        n, centred = len(y), y - y.mean()
        mean = np.ones(n) @ X / n
        gram, Xy = X.T @ X - n * np.outer(mean, mean), centred @ X
        if solver == "lasso_path":
            options = {"tol": tol, "max_iter": 100_000, "check_input": False, "copy_X": False}
            coef = lasso_path(X, centred, alphas=lams, precompute=gram, Xy=Xy, **options)[1].T
        elif solver == "lars":
            options = {"n_samples": n, "alpha_min": lams[-1], "max_iter": 10_000}
            knots, _, path = lars_path_gram(Xy, gram, method="lasso", **options)
            coef = np.array([np.interp(-lams, -knots, column) for column in path]).T
        else:
            # One target for each λ lets a single SVD of the Gram matrix serve them all.
            values, vectors = np.linalg.eigh(gram)
            root = np.sqrt(np.maximum(values, 1e-16 * values[-1]))
            targets = np.tile((Xy @ vectors / root)[:, None], len(lams))
            coef = ridge_regression((vectors * root).T, targets, n * lams, solver="svd")
        return coef, y.mean() - coef @ mean

    return fit


def sklearn_svm(job, solver):
    from scipy.sparse import csr_array
    from sklearn.svm import SVC, LinearSVC

    def fit(X, y, lams, tol):
        X = csr_array(X) if np.mean(X[:100] != 0) < 0.2 else X
        models = [
            SVC(kernel="linear", C=C, tol=tol, cache_size=2000)
            if solver == "libsvm"
            # LIBLINEAR penalises the intercept, less so the larger its column is.
            else LinearSVC(loss="hinge", C=C, tol=tol, intercept_scaling=10, max_iter=10_000)
            for C in 1 / (len(y) * lams)
        ]
        coef = [csr_array(model.fit(X, y).coef_).toarray() for model in models]
        return np.array(coef), np.array([model.intercept_ for model in models])

    return fit


def adelie(job):
    import adelie as ad
    from threadpoolctl import threadpool_limits

    threadpool_limits(1, "blas")  # idle BLAS threads would spin against adelie's own

    def fit(X, y, lams, tol):
        if job.loss == "softmax":
            glm = ad.glm.multinomial(np.eye(int(y.max()) + 1)[y.astype(int)])
            lams = lams / glm.y.shape[1]  # adelie divides this loss by the number of classes
        else:
            glm = {"squared": ad.glm.gaussian, "logistic": ad.glm.binomial}[job.loss](y)
        state = ad.grpnet(
            X,
            glm,
            alpha=float(job.penalty == "l1"),
            penalty=np.ones(X.shape[1]),
            lmda_path=lams,
            tol=tol,
            irls_tol=tol,
            max_iters=10**8,
            early_exit=False,
            n_threads=os.cpu_count(),
            progress_bar=False,
        )
        return state.betas.toarray(), state.intercepts

    return fit


def skglm(job):
    from skglm import datafits, penalties, solvers
    from skglm.utils.jit_compilation import compiled_clone

    def fit(X, y, lams, tol):
        solver = solvers.ProxNewton(tol=tol, max_iter=200, fit_intercept=True, warm_start=True)
        loss, penalty = compiled_clone(datafits.Logistic()), compiled_clone(penalties.L1(1.0))
        signs, w, path = 2 * y - 1, np.zeros(X.shape[1] + 1), []
        for lam in lams:
            penalty.alpha = lam
            w = solver._solve(X, signs, loss, penalty, w, X @ w[:-1] + w[-1])[0]
            path.append(w.copy())
        return np.array(path)[:, :-1], np.array(path)[:, -1]

    fit(np.asfortranarray(job.X[:200]), job.y[:200], job.lams[-1:], 1e-3)  # Numba compiles here
    return fit


def sklearn(setup, solver, *solves, loosest=1e-2):
    return {f"sklearn {solver}": Peer(partial(setup, solver=solver), solves, loosest)}


SMOOTH = ("squared *", "logistic *", "softmax *")

# The likely fastest come first, so that they cut the others short.
PEERS = {
    **sklearn(sklearn_gram, "ridge", "squared l2 *"),
    **sklearn(sklearn_gram, "lasso_path", "squared l1 *"),
    **sklearn(sklearn_gram, "lars", "squared l1 *"),
    **sklearn(sklearn_logistic, "newton-cholesky", "logistic l2 *", loosest=100),
    **sklearn(sklearn_logistic, "newton-cd-gram", "logistic l1 *", "logistic * one", loosest=100),
    **sklearn(sklearn_logistic, "newton-cg", "logistic l2 *", "softmax l2 *"),
    **sklearn(sklearn_logistic, "lbfgs", "logistic l2 *", "softmax l2 *"),
    **sklearn(sklearn_logistic, "liblinear", "logistic * one"),
    **sklearn(sklearn_svm, "libsvm", "hinge l2 one", loosest=0.1),
    **sklearn(sklearn_svm, "liblinear hinge", "hinge l2 sweep", loosest=0.1),
    "glmnet": Peer(None, SMOOTH, 1e-5, "glmnet"),
    "adelie": Peer(adelie, SMOOTH, 1e-3, "adelie", "F"),
    "skglm": Peer(skglm, ("logistic l1 *",), 1e-3, "skglm", "F"),
}

# Each runs once at a tight tolerance, to give the best objective a start that no entrant can lower.
REFERENCES = {
    "squared l2": ("sklearn ridge", 1e-13),
    "squared l1": ("sklearn lasso_path", 1e-13),
    "logistic l2": ("sklearn newton-cholesky", 1e-8),
    "logistic l1": ("sklearn newton-cd-gram", 1e-8),
    "softmax l2": ("sklearn newton-cg", 1e-7),
    # No peer solves these tightly in reasonable time; jaxerm's duality gap vouches for its answer.
    "hinge l2": ("jaxerm", 1e-10),
}
