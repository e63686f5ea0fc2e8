"""`python -m jaxerm`: a cross-validated sweep on scikit-learn's breast cancer data."""

import argparse
import sys
import time
from pathlib import Path

import jax
from matplotlib.figure import Figure
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import jaxerm as erm


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxerm", description=__doc__)
    parser.add_argument(
        "--plot", type=Path, default=Path("cross_validation.png"), help="where to save the plot"
    )
    destination = parser.parse_args().plot
    # A redirected stream on Windows cannot encode λ.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]

    X, y = load_breast_cancer(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, y, stratify=y, random_state=0)
    problem = erm.Problem(X, y, erm.losses.logistic, erm.penalties.L1(), standardize=True)
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        cv = erm.cross_validate(problem)
        seconds.append(time.perf_counter() - began)
    accuracy = erm.risk(problem.replace(X=X_test, y=y_test), cv.best, erm.metrics.accuracy)

    device = jax.devices()[0]
    print(f"Device:             {device.device_kind} ({device.platform}, JAX {jax.__version__})")
    print(f"Data:               Wisconsin breast cancer, {len(X)} rows x {X.shape[1]} columns")
    print(f"Models:             {cv.scores.size + len(cv.lams)} L1 logistic regressions")
    print(f"Chosen λ:           {cv.lam_best:.3g}, keeping {(cv.best.coef != 0).sum()} columns")
    print(f"Held-out accuracy:  {accuracy:.1%} on {len(X_test)} rows")
    print(f"Time:               {seconds[1]:.2f} s ({seconds[0]:.1f} s with compilation)")
    figure = Figure(layout="constrained")
    erm.plot.cross_validation(cv, figure.subplots()).set_title(
        "Breast cancer, L1 logistic regression"
    )
    try:
        figure.savefig(destination, dpi=150)
    except (OSError, ValueError) as error:
        parser.exit(1, f"Could not save the plot: {error}. Name another file with --plot.\n")
    print(f"Plot:               {destination}")


if __name__ == "__main__":
    main()
