"""PPO's presets for Atari, at their full length.

    python experiments/ppo_on_envpool.py Pong-v5
    python experiments/ppo_on_envpool.py Pong-v5 --preset small --seeds 1

Only the seeds that experiments/results/envpool.csv lacks are trained, and a stopped run goes on.
"""

import argparse
from pathlib import Path

from trials import Trials

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", help="its name in envpool")
    parser.add_argument("--preset")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--runs", type=Path, default=Path("runs/envpool"))
    arguments = parser.parse_args()
    trials, env = Trials("envpool", arguments.runs), f"envpool:{arguments.task}"
    method = f"ppo {arguments.preset}" if arguments.preset else "ppo"
    trials.fill(env, method, arguments.seeds, "ppo", preset=arguments.preset)
    trials.report(env, [method], "return", "cpu_seconds")
