"""Tunes PPO's learning rate with Optuna, which prunes the trials that fall behind.

    python experiments/tune_with_optuna.py    # needs: pip install optuna

A pruned trial's folder is saved like any other, so `jaxrl resume` can still finish it.
"""

import math
from pathlib import Path
from typing import Any

import optuna

import jaxrl


def objective(trial: optuna.Trial, out: Path, env: str, **settings: Any) -> float:
    def report(row: dict[str, Any]) -> None:
        if math.isfinite(row["episode_return"]):
            trial.report(row["episode_return"], row["update"])
            if trial.should_prune():
                raise optuna.TrialPruned

    rate = trial.suggest_float("learning_rate", 1e-5, 1e-2, log=True)
    folder = out / f"trial-{trial.number}"
    [run] = jaxrl.runs.run(
        "ppo", env, folder, learning_rate=rate, callback=report, quiet=True, **settings
    )["runs"]
    if run["status"] == "interrupted":
        raise KeyboardInterrupt
    return run["eval"]["return"] if run["status"] == "finished" else math.nan


if __name__ == "__main__":
    pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=10)
    study = optuna.create_study(direction="maximize", pruner=pruner)
    study.optimize(lambda trial: objective(trial, Path("runs/optuna"), "CartPole-v1"), n_trials=12)
    print(study.best_params, study.best_value)
