import shutil

import jax
import pytest

from jaxrl.runs.config import plan
from jaxrl.runs.execute import group, runner
from jaxrl.training.program import Program
from tests import tiny


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "finished"
    tiny.train(folder)
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


@pytest.fixture(scope="module")
def quick():
    """For a module that trains the same run often: it compiles once, and draws no curve."""
    made = {}

    def stage_programs(runs, steps, devices):
        leaves, structure = jax.tree.flatten([(run.agent, run.env, run.seed) for run in runs])
        key = *leaves, structure, steps, devices
        return made.setdefault(key, plan.stage_programs(runs, steps, devices))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(group, "stage_programs", stage_programs)
        patch.setattr(Program, "close", lambda _: None)
        patch.setattr(runner, "draw_own_curve", lambda _: None)
        yield
