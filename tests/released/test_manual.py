"""The examples and commands of the last release's manual still run.

manual/ holds its code blocks, page by page, and is never edited. A page whose code is the same
today is left to tests/test_docs.py.
"""

from pathlib import Path

import pytest

from jaxrl.cli import main
from tests import test_docs
from tests.test_docs import commands, examples, shortened

PAGES = sorted(Path(__file__).with_name("manual").glob("*.md"))


def changed(code):
    today = [code(page) for page in test_docs.PAGES]
    pages = [page for page in PAGES if code(page) and code(page) not in today]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@changed(examples)
def test_examples_run(page, tmp_path, monkeypatch):
    test_docs.test_examples_run(page, tmp_path, monkeypatch)


@pytest.mark.learning
@changed(commands)
def test_commands_run(page, tmp_path, monkeypatch):
    if page.name == "results.md":  # it reads a run that an earlier page trained
        out = str(tmp_path / "runs" / "cartpole")
        assert main(shortened("train", "ppo", "--env", "CartPole-v1", "--out", out)) == 0
    test_docs.test_commands_run(page, tmp_path, monkeypatch)
