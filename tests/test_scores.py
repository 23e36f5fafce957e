"""The statistics of experiments/scores.py, and the table that it keeps."""

import importlib

import numpy as np
import pytest

from tests.tiny import ROOT


@pytest.fixture
def scores(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments")
    return importlib.import_module("scores")


def test_the_interquartile_mean_drops_a_quarter_at_each_end(scores):
    assert scores.interquartile_mean(np.array([1000, 3, 4, -50, 5, 6, 7, 8, 2, 9])) == 5.5
    assert scores.interquartile_mean(np.array([1, 2, 6])) == 3


def test_the_interval_of_two_seeds_spans_them(scores):
    assert scores.bootstrap_interval(np.array([2.0, 4.0])).tolist() == [2, 4]


def test_the_manual_shows_the_stored_scores(scores):
    assert scores.table() in scores.PAGE.read_text()
