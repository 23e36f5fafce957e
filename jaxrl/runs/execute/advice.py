"""Warnings about a run that goes on without an error, but not as its user expects."""

import math
from collections.abc import Mapping

import numpy as np

from jaxrl.runs.config.layers import Config, Run
from jaxrl.training.rollout import padded_to

_HUGE_LOSS = 1e7  # the squared error of a return that is off by thousands
_MOSTLY_REAL = 0.8  # the share of real steps below which the rest is worth a word


def on_rewards(config: Config, runs: list[Run], means: Mapping[str, np.ndarray]) -> dict[str, str]:
    """Beside a critic's huge gradient, the clipping of the norm leaves the policy none."""
    for name in sorted((name for name in means if name.endswith("loss")), key=len, reverse=True):
        for index in np.flatnonzero(np.isfinite(means[name]) & (means[name] > _HUGE_LOSS)):
            run = runs[index]
            if not (config.values | run.overrides)["normalize_rewards"]:
                text = (
                    f"Run {run.number} has a {name} of {means[name][index]:.1e}. If its rewards "
                    "are that large, the policy will hardly learn: use --normalize-rewards, or "
                    "--reward-scale."
                )
                return {"rewards": text}
    return {}


def on_idle_rows(run: Run, real: int, iterations: int) -> dict[str, str]:
    """`real` steps of so many iterations were transitions. A task with a horizon pads by design."""
    budget = iterations * math.prod(run.agent.batch_shape(run.env.spec))
    if real >= _MOSTLY_REAL * budget or padded_to(run.agent, run.env.spec) is not None:
        return {}
    text = (
        f"Only {real / budget:.0%} of the steps of run {run.number} are real so far, since each "
        "episode spends one on its reset. --steps counts both kinds, and env_steps the real ones."
    )
    return {"idle rows": text}
