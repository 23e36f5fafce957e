"""How much faster a study tunes in batches than one trial after another.

    python experiments/study_speed.py

Both are whole `jaxrl study` commands, which start with an empty compilation cache.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STUDY = """
tasks = ["CartPole-v1"]
seeds = 1
steps = 200_000
trials = 32

[methods.PPO]
agent = "ppo"
search.learning_rate = { low = 1e-4, high = 1e-2, log = true }
"""


def seconds(text: str) -> float:
    with tempfile.TemporaryDirectory() as home:
        Path(home, "study.toml").write_text(text)
        command = [
            sys.executable,
            "-m",
            "jaxrl",
            "study",
            "study.toml",
            "--out",
            "out",
            "--part",
            "0",
        ]
        variables, began = os.environ | {"XDG_CACHE_HOME": home}, time.perf_counter()
        subprocess.run(command, cwd=home, env=variables, check=True, capture_output=True)
        return time.perf_counter() - began


if __name__ == "__main__":
    together, in_turn = seconds(STUDY), seconds(f"parallel_trials = 1\n{STUDY}")
    print(f"{together:.0f} s against {in_turn:.0f} s: {in_turn / together:.1f} times as fast")
