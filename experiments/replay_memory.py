"""The peak memory that a large replay adds to a run, as a multiple of the replay's own size.

It reads Linux's count:  python experiments/replay_memory.py
"""

import resource
import tempfile

import jaxrl
from jaxrl.tuning.memory import size_in_bytes

BRIEF = {"steps": 96, "log_every": 32, "checkpoint_every": 32, "eval_episodes": 1, "quiet": True}


def peak_and_size(rows: int) -> tuple[int, int]:
    with tempfile.TemporaryDirectory() as out:
        jaxrl.runs.run("sac", "Pendulum-v1", out, replay_size=rows, devices=1, **BRIEF)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return peak, size_in_bytes(jaxrl.load(out)[1].agent.per_env)


if __name__ == "__main__":
    base, _ = peak_and_size(2**11)  # loads and starts all that the large run needs
    peak, size = peak_and_size(2**25)
    print(f"A replay of {size / 2**20:.0f} MiB adds {(peak - base) / size:.2f} times its size.")
