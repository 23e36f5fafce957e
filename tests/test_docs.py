"""The manual's examples run, its links lead somewhere, and every agent is under contract."""

import importlib
import re

import pytest

from jaxrl.agents import AGENTS
from tests.contract import Contract
from tests.tiny import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# The other pages' examples train for minutes, or need the reader's own code.
RUNNABLE = ["README.md", "docs/losses.md", "docs/runs.md", "docs/agents/actor-critic.md"]


@pytest.mark.parametrize("page", RUNNABLE)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text())
    assert not [target for target in targets if not (page.parent / target).exists()]


@pytest.mark.parametrize("name", AGENTS)
def test_every_registered_agent_is_under_contract(name):
    module = importlib.import_module(f"tests.agents.test_{name}")
    cases = [x for x in vars(module).values() if isinstance(x, type) and issubclass(x, Contract)]
    assert AGENTS[name] in [type(case.agent) for case in cases]


def test_the_loop_that_takes_only_our_losses_learns(capsys):
    importlib.import_module("experiments.own_loop").main()
    lengths = [int(n) for n in re.findall(r"(\d+) steps an episode", capsys.readouterr().out)]
    assert lengths[-1] > 300
