"""The manual's examples run, its links lead somewhere, and every agent is under contract."""

import ast
import importlib
import re
import shlex
import subprocess
import sys
import textwrap

import pytest

from jaxrl.agents import AGENTS
from jaxrl.cli import main
from jaxrl.testing import Contract
from tests.tiny import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


def examples(page):
    """A page's Python blocks, which run as one script."""
    blocks = re.findall(r"^ *```python\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE)
    return "\n".join(map(textwrap.dedent, blocks))


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(examples(page), {})


def commands(page):
    """A page's calls of jaxrl, but for those that need a cluster, a GPU's compiler or an extra."""
    blocks = re.findall(r"^```(?:sh|bash)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    needs = "--coordinator|--executor|--compile-for|--track|jaxmarl:|runs/3m|my_package"
    return [x for x in lines if x.startswith("jaxrl ") and not re.search(needs, x)]


def shortened(command, *words):
    """The same with one update, at most two seeds, and a short evaluation. A later flag wins."""
    training = "--steps 1 --eval-episodes 2 --eval-max-length 3"
    stages = " --baseline-steps 1 --model-steps 1" * ("i2a" in words)
    more = {
        "train": training + stages + " --seeds 2" * ("--seeds" in words),
        "resume": "--steps 1024",
        "eval": "--episodes 2 --eval-max-length 3",
        "bench": "--steps 1 --repeats 1" * ("--tune" not in words),
    }
    return [command, *words, *more.get(command, "").split()]


@pytest.mark.learning
@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_commands_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for block, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", page.read_text(), re.DOTALL):
        (tmp_path / name).write_text(block)
    for block, name in re.findall(r"```toml\n(# (\w+\.toml)\n.*?)```", page.read_text(), re.DOTALL):
        short = re.sub(r"(?m)^(seeds|steps|trials) = .*", r"\1 = 2", block)
        (tmp_path / name).write_text(f"eval_episodes = 2\neval_max_length = 3\n{short}")
    if ".npz" in "".join(commands(page)):
        exec(examples(page), {})  # it writes the dataset
    for line in commands(page):
        assert main(shortened(*shlex.split(line, comments=True)[1:])) == 0, line


def test_examples_import_only_public_names():
    code = "\n".join([*map(examples, PAGES), (ROOT / "experiments" / "dqn.py").read_text()])
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "jaxrl":
            public = getattr(importlib.import_module(node.module), "__all__", ())
            assert {alias.name for alias in node.names} <= set(public), node.module


def test_the_architecture_lists_every_public_module():
    files = [x for x in ROOT.glob("jaxrl/**/*.py") if "\n__all__ = " in x.read_text()]
    modules = {".".join(x.relative_to(ROOT).with_suffix("").parts) for x in files}
    listed = re.findall(r"^\| `(jaxrl[\w.]*)`", (ROOT / "docs/architecture.md").read_text(), re.M)
    assert set(listed) == {module.removesuffix(".__init__") for module in modules}


def test_every_documented_name_works_after_importing_jaxrl_alone():
    text = "".join(page.read_text() for page in PAGES)
    names = sorted(set(re.findall(r"(?<![\w/.-])jaxrl(?:\.[A-Za-z_]\w*)+", text)))
    assert "jaxrl.training.compiler_options" in names
    # Forgetting the package each time keeps one name's imports from helping the next.
    code = f"""
import sys
for name in {names}:
    if name.rpartition(".")[0] in sys.modules:
        for module in [each for each in sys.modules if each.partition(".")[0] == "jaxrl"]:
            del sys.modules[module]
    import jaxrl
    eval(name)
assert not hasattr(jaxrl, "nothing") and not hasattr(jaxrl.networks, "nothing")
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text())
    assert not [target for target in targets if not (page.parent / target).exists()]


@pytest.mark.parametrize("name", AGENTS)
def test_every_registered_agent_is_under_contract(name):
    module = importlib.import_module(f"tests.agents.test_{name}")
    cases = [x for x in vars(module).values() if isinstance(x, type) and issubclass(x, Contract)]
    assert AGENTS[name] in [type(case.agent) for case in cases]


@pytest.mark.learning
def test_the_loop_that_takes_only_our_losses_learns(capsys):
    importlib.import_module("experiments.own_loop").main()
    lengths = [int(n) for n in re.findall(r"(\d+) steps an episode", capsys.readouterr().out)]
    assert lengths[-1] > 300
