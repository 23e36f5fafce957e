"""The scripts behind the manual's figures."""

import importlib
import math
import sys

import pytest

from tests.tiny import ROOT


@pytest.fixture(autouse=True)
def _scripts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments")
    monkeypatch.syspath_prepend(ROOT / "experiments" / "peers")


def test_the_manual_shows_the_stored_scores():
    scores = importlib.import_module("scores")
    assert [table for table in scores.tables() if table not in scores.PAGE.read_text()] == []


def test_a_score_on_the_edge_rounds_alike_on_every_processor():
    rows = [{"greedy": score} for score in ("73.00", "73.10", "57.40", "82.25")]
    assert importlib.import_module("scores").cell(rows, spread=True) == "73.0 (57.4 to 82.2)"


@pytest.mark.parametrize(("score", "steps"), [(5, 300), (8, math.inf)])
def test_a_peer_is_timed_to_the_first_whole_row_with_the_score(score, steps, tmp_path):
    (tmp_path / "metrics.csv").write_text("env_steps,eval_return\n100,1\n200,\n300,7\n400,9")
    timed = importlib.import_module("to_score").timed
    assert timed([sys.executable, "-c", ""], tmp_path, score, math.inf)[1] == steps
