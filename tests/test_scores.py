"""The table that experiments/scores.py keeps."""

import importlib

import pytest

from tests.tiny import ROOT


@pytest.fixture
def scores(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments")
    return importlib.import_module("scores")


def test_the_manual_shows_the_stored_scores(scores):
    assert scores.table() in scores.PAGE.read_text()
