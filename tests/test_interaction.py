"""What a person sees: summaries, plots, progress, Ctrl-C, the demonstration and the manual."""

import doctest
import json
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxerm as erm
from jaxerm.__main__ import main
from jaxerm.data import device
from jaxerm.fitting import feedback

ROOT = Path(__file__).parent.parent


@pytest.fixture
def problem(toy):
    return erm.Problem(toy.X, toy.c, erm.losses.logistic, erm.penalties.L1())


def test_results_print_briefly(problem):
    cv = erm.cross_validate(problem)
    for result, fact in ((cv, "500 CONVERGED"), (cv.path, "100 models"), (cv.best, "3 of 3")):
        assert fact in repr(result)
        assert len(repr(result).splitlines()) <= 6


def test_the_plot_marks_both_choices(problem):
    cv = erm.cross_validate(problem)
    axes = erm.plot.cross_validation(cv, Figure().subplots())
    assert [line.get_xdata()[0] for line in axes.lines[-2:]] == [cv.lam_best, cv.lam_1se]
    assert axes.get_xscale() == "log"


def test_progress_shows_only_on_long_calls(problem, capsys, monkeypatch):
    erm.cross_validate(problem)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(feedback, "_QUIET_SECONDS", 0)
    erm.cross_validate(problem)
    assert "600/600" in capsys.readouterr().err


def test_ctrl_c_stops_a_call_between_chunks(problem, monkeypatch, request):
    # A process started in the background ignores the signal.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    # On a device this slow, the toy problem is a long one.
    monkeypatch.setattr(device, "CPU", device.CPU._replace(flops_per_second=1e5))
    finished = []

    def interrupt(progress, program, lanes):
        finished.append(lanes)
        signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(feedback.Progress, "report", interrupt)
        with pytest.raises(KeyboardInterrupt):
            erm.solve(problem, 0.01)
    assert finished == [0]
    assert erm.solve(problem, 0.01).converged


def test_the_demonstration(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["jaxerm"])
    main()
    facts = dict(line.split(":", 1) for line in capsys.readouterr().out.splitlines())
    assert {"Device", "Chosen λ", "Time"} <= facts.keys()
    assert float(facts["Held-out accuracy"].split("%")[0]) > 93
    assert (tmp_path / "cross_validation.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "page",
    ["README.md", *(f"docs/{name}.md" for name in ("guide", "solvers", "descent", "theory"))],
)
def test_the_manuals_examples(page):
    text = (ROOT / page).read_text(encoding="utf-8").replace("```", "\n```")
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    outcome = runner.run(doctest.DocTestParser().get_doctest(text, {}, page, page, 0))
    assert outcome.attempted > 0
    assert outcome.failed == 0


def test_the_quick_start_notebook(monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    notebook = json.loads((ROOT / "notebooks/quick_start.ipynb").read_text(encoding="utf-8"))
    names = {}
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert np.mean(names["cv"].best.predict_labels(names["X_test"]) == names["y_test"]) > 0.93
