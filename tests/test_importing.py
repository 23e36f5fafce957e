import subprocess
import sys

from jaxrl.importing import deferred


def test_a_deferred_module_loads_when_it_is_used(tmp_path, monkeypatch):
    (tmp_path / "slow_module.py").write_text("answer = 42")
    monkeypatch.syspath_prepend(tmp_path)
    with deferred("slow_module", "sys"):
        import slow_module

        assert sys.modules["sys"] is sys
    assert "slow_module" not in sys.modules
    assert slow_module.answer == sys.modules.pop("slow_module").answer == 42


def test_gymnax_loads_its_plotting_libraries_only_to_draw():
    code = """
import sys, jaxrl
jaxrl.make_env("CartPole-v1")
assert not {"matplotlib.pyplot", "seaborn", "pandas", "chex"} & set(sys.modules)
assert sys.modules["gymnax.environments.bsuite.catch"].plt.Circle((0, 0)).radius
"""
    subprocess.run([sys.executable, "-c", code], check=True)
