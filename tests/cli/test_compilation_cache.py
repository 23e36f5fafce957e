"""The command line's cache of compiled programs, in processes of their own."""

import os
import socket
import subprocess
import sys

from jaxrl.cli import compilation_cache

PROGRAM = """
import sys, jax, numpy as np
from jaxrl.cli.cluster import Cluster
from jaxrl.cli.startup import configure

configure()
Cluster(False, sys.argv[1], 2, int(sys.argv[2])).join()
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
total = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(np.full(1, 1.0 + jax.process_index()))
print("\\nRESULT", *np.asarray(total), "cache_hits" in events,
      events.count("compile_requests_use_cache") == events.count("cache_hits"))
"""


def test_the_programs_that_were_used_longest_ago_go_first(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setattr(compilation_cache, "MAX_BYTES", 250)
    monkeypatch.setattr("jax.config.update", lambda *_: None)
    read_and_written = {
        "tuned/winner.toml": (1, 1),
        "old-cache": (2, 2),
        "process-1/old-cache": (3, 3),
        "xla_gpu_per_fusion_autotune_cache_dir/old.textproto": (3, 3),
        "read-cache": (5, 1),
        "written-cache": (1, 4),
    }
    for name, times in read_and_written.items():
        (path := tmp_path / "jaxrl" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(100))
        os.utime(path, times)

    def left():
        compilation_cache.turn_on()
        return {path.name for path in tmp_path.rglob("*") if path.is_file()}

    assert left() == {"winner.toml", "read-cache", "written-cache"}
    monkeypatch.setenv("JAX_COMPILATION_CACHE_MAX_SIZE", "100")
    assert left() == {"winner.toml", "read-cache"}


def test_no_process_of_a_cluster_compiles_twice_without_a_shared_home(tmp_path):
    variables = {k: x for k, x in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    for is_cached in (False, True):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        processes = [
            subprocess.Popen(
                [sys.executable, "-c", PROGRAM, address, number],
                env=variables | {"XDG_CACHE_HOME": str(tmp_path / number), "XLA_FLAGS": ""},
                stdout=subprocess.PIPE,
                text=True,
            )
            for number in "01"
        ]
        try:
            texts = [process.communicate(timeout=300)[0] for process in processes]
        finally:
            for process in processes:
                process.kill()
        assert all(f"RESULT 3.0 {is_cached} {is_cached}" in text for text in texts), texts
