"""Set before JAX starts: four simulated devices, and quick compilation in place of quick code."""

import atexit
import gc
import importlib.metadata
import os
import shutil
import tempfile

import pytest

os.environ["JAX_PLATFORMS"] = "cpu"
_FLAGS = [
    "--xla_force_host_platform_device_count=4",
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
]
if importlib.metadata.version("jaxlib").startswith("0.10."):
    _FLAGS.append("--xla_cpu_use_fusion_emitters=false")  # halves the time; gone in 0.11
os.environ["XLA_FLAGS"] = " ".join(_FLAGS)
# One cache for this test run, which its workers and child processes inherit.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="jaxrl-tests-")
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)
os.environ["XDG_CACHE_HOME"] = os.environ["JAX_COMPILATION_CACHE_DIR"]  # hides what --tune stored
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"  # of no use here, and slow to write
gc.set_threshold(100_000, 50, 100)  # tracing makes many objects, and hardly any cycles


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    """Each holds memory maps, of which a process may have only so many."""
    yield
    import jax

    jax.clear_caches()


_AGENTS_BESIDE_PPO = (
    *("a2c", "impala", "pqn", "sac", "bc", "dagger"),
    *("curiosity", "feudal", "ic3net", "i2a", "unreal", "librarian"),
)
# Markers that go by a test's place, or by a name that it inherits.
_MARKED = {
    "suites": ("tests/suites/",),
    "learning": ("::test_it_learns_the_best_action",),
    "slow": (
        *(f"test_{agent}.py::Test" for agent in _AGENTS_BESIDE_PPO),
        *("test_open.py", "test_stored_runs.py", "test_machine.py", "test_launches.py"),
        *("test_processes.py", "test_simulator_lives.py", "test_gymnasium_habits.py"),
        *("test_compilation_cache.py", "::test_interrupting_every_stage"),
        *("test_onnx.py", "test_overlap.py", "test_dagger.py", "released/test_manual.py"),
        *("::test_another_mode_reuses", "::test_an_update_enters", "::test_features_combine"),
        *("::test_every_environment_traces", "::test_training_evaluation_and_export_stay"),
        *("::test_every_agent_shows", "::test_it_goes_on_after_a_kill", "::test_pong_trains"),
    ),
    "quick": (
        *("jaxrl/", "tests/losses/", "tests/learning/", "tests/envs/tasks/", "test_distributions"),
        *("test_settings.py", "test_config.py", "test_schema.py"),
        *("test_wrappers.py", "test_loop.py", "test_export.py", "test_links", "test_originals.py"),
        *("test_ppo.py::TestContract::test_updates", "test_a_run_is_jaxrl_train"),
    ),
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for marker, parts in _MARKED.items():
            if any(part in item.nodeid for part in parts):
                item.add_marker(marker)
