"""What holds of the suites whether or not they are installed."""

import sys
import tomllib

import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.envs.registry import names_code
from jaxrl.envs.suites import SUITES
from jaxrl.errors import BadInput
from tests.tiny import ROOT

OPTIONAL = [suite for suite in SUITES.values() if suite.prefix != "gymnasium"]


@pytest.mark.parametrize("suite", OPTIONAL, ids=lambda suite: suite.prefix)
def test_a_missing_suite_gives_a_command_that_exists(suite, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, suite.package, None)
    name, command = f"{suite.prefix}:{suite.example}", f"pip install '.[{suite.prefix}]'"
    with pytest.raises(BadInput) as caught:
        jaxrl.make_env(name)
    assert main(["list"]) == 0
    assert command in str(caught.value) and command in capsys.readouterr().out
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert suite.prefix in project["optional-dependencies"]
    assert not names_code(name)


@pytest.mark.parametrize("module", ["playground", "navix"])
def test_a_users_module_keeps_a_name_that_is_also_a_prefix(module, tmp_path, monkeypatch):
    (tmp_path / f"{module}.py").write_text("import jaxrl\nmake = lambda: jaxrl.make_env('TMaze')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)  # so that it is restored
    del sys.modules[module]
    assert names_code(f"{module}:make")
    assert jaxrl.make_env(f"{module}:make") == jaxrl.make_env("TMaze")
