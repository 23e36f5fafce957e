"""The whole process of a one-update run, as a share of its time at another commit.

    python experiments/start_up.py COMMIT

The two take turns, first with an empty compilation cache and then with what that run left.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT, ROUNDS = Path(__file__).resolve().parents[1], 3
COMMAND = [sys.executable, "-m", "jaxrl", "train", "ppo", "--env", "CartPole-v1", "--steps", "1"]


def cold_and_warm(source: Path | str) -> list[float]:
    with tempfile.TemporaryDirectory() as home:
        variables, seconds = os.environ | {"PYTHONPATH": str(source), "XDG_CACHE_HOME": home}, []
        for out in ("cold", "warm"):
            began = time.perf_counter()
            subprocess.run(
                [*COMMAND, "--out", out], cwd=home, env=variables, check=True, capture_output=True
            )
            seconds.append(time.perf_counter() - began)
    return seconds


def main(commit: str) -> None:
    with tempfile.TemporaryDirectory() as other:
        archive = subprocess.check_output(["git", "archive", commit, "jaxrl"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", other], input=archive, check=True)
        subprocess.run(
            [sys.executable, "-m", "compileall", "-q", other, ROOT / "jaxrl"], check=True
        )
        rounds = [(cold_and_warm(ROOT), cold_and_warm(other)) for _ in range(ROUNDS)]
    for index, name in enumerate(("No cache", "With a cache")):
        seconds = statistics.median(ours[index] for ours, _ in rounds)
        share = statistics.median(ours[index] / theirs[index] for ours, theirs in rounds)
        print(f"{name}: {seconds:.1f} s, {share:.2f} of the time at {commit}")


if __name__ == "__main__":
    main(sys.argv[1])
