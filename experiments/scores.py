"""What the general agents reach with their defaults and no preset, beside Stable-Baselines3.

    python experiments/scores.py report
    python experiments/scores.py measure [--methods ppo] [--envs CartPole-v1 ...]

`report` rebuilds the tables in docs/scores.md and its figure from experiments/results/scores*.csv.
`measure` first trains the tasks that scores.csv lacks. To repeat one, delete its rows.
"""

import argparse
import re
import statistics
import tempfile
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tables import IMAGES, RESULTS, Row, read, replace_rows
from trials import FIRST_SEED

import jaxrl
from jaxrl.runs.output.figures import save_figure
from jaxrl.runs.store.metrics import read_metrics

PAGE = IMAGES.parent / "scores.md"
SCORES, CURVES, PEER = (RESULTS / f"scores{x}.csv" for x in ("", "_curves", "_sb3"))
KEY, POINTS = ("method", "env"), 20
INVENTORY, DOOR_KEY = "inventory:Inventory", "navix:Navix-DoorKey-5x5-v0"
CATCH, CHEETAH = "envpool:BallInCupCatch-v1", "envpool:CheetahRun-v1"
CLASSIC = {
    **dict.fromkeys(["CartPole-v1", "Acrobot-v1", "Pendulum-v1"], 500_000),
    **dict.fromkeys(["MountainCar-v0", "MountainCarContinuous-v0"], 1_000_000),
}
PHYSICS = {
    f"envpool:{task}": 1_000_000
    for task in ("LunarLander-v3", "BipedalWalker-v3", "HalfCheetah-v4", "Hopper-v4")
}
MINATAR = {f"{game}-MinAtar": 10_000_000 for game in ("Asterix", "Freeway", "SpaceInvaders")}
MINATAR["Breakout-MinAtar"] = 4_000_000
SPARSE = {DOOR_KEY: 300_000, CATCH: 300_000}


class Method(NamedTuple):
    title: str
    steps: dict[str, int]  # on each of its tasks


METHODS = {
    "ppo": Method("PPO", {INVENTORY: 300_000} | CLASSIC | PHYSICS | MINATAR | SPARSE),
    "a2c": Method("A2C", CLASSIC),
    "impala": Method("IMPALA", CLASSIC),
    "pqn": Method("PQN", {x: CLASSIC[x] for x in ("CartPole-v1", "Acrobot-v1", "MountainCar-v0")}),
    "sac": Method("SAC", {INVENTORY: 30_000, CHEETAH: 100_000}),
    "ppo 0.2": Method("PPO with `--preset 0.2`", SPARSE),
}
# PPO and A2C keep the colours that they have as controls in the other figures.
COLOURS = {"ppo": "C1", "a2c": "C2", "impala": "C0", "pqn": "C3", "ppo 0.2": "C4"}


def measure(method: str, env: str, seeds: int | None, folder: Path) -> None:
    agent, _, preset = method.partition(" ")
    name, steps = {"method": method, "env": env}, METHODS[method].steps[env]
    runs = jaxrl.runs.run(
        agent,
        env,
        folder,
        preset=preset or "none",
        steps=steps,
        seed=FIRST_SEED,
        seeds=seeds or (3 if env.startswith("envpool:") else 5),
        devices=1,
        log_every=steps // POINTS,
        eval_episodes=256 if env == "Pendulum-v1" else 128 if ":" not in env else 32,
    )["runs"]
    if unfinished := [run for run in runs if run["status"] != "finished"]:
        raise SystemExit(f"{method} on {env}: seed {unfinished[0]['seed']} did not finish.")
    scores = [
        name
        | {"seed": run["seed"]}
        | {"return": f"{run['eval']['return']:.2f}"}
        | {"greedy": f"{run['eval_greedy']['return']:.2f}"}
        for run in runs
    ]
    replace_rows(CURVES, [name | point for point in curve(folder)], KEY)
    replace_rows(SCORES, scores, KEY)


def curve(folder: Path) -> list[Row]:
    """The quartiles over seeds of the training return, at each log point where an episode ended."""
    rows, points = read_metrics(folder / "metrics.csv")[1], []
    for update in sorted({int(row["update"]) for row in rows}):
        logged = [(r["env_steps"], r["episode_return"]) for r in rows if int(r["update"]) == update]
        steps, returns = np.array(logged, float).T
        if np.isfinite(returns).any():
            quartiles = np.nanpercentile(returns, [25, 50, 75]).round(2)
            named = dict(zip(("low", "median", "high"), quartiles, strict=True))
            points.append({"env_steps": round(steps.mean()), **named})
    return points


def rows_of(path: Path, env: str, method: str | None = None) -> list[Row]:
    return [row for row in read(path) if (row["env"], row.get("method")) == (env, method)]


def cell(rows: list[Row], policy: str = "greedy", spread: bool = False) -> str:
    """The median over seeds. It is exact in decimal, so every processor rounds it alike."""
    if not (scores := sorted(Decimal(row[policy]) + 0 for row in rows)):  # -0 + 0 is 0
        return ""
    middle = statistics.median(scores)
    digits = 0 if abs(middle) >= 200 else 1 if abs(middle) > 1 else 2
    middle, low, high = (f"{x:,.{digits}f}" for x in (middle, scores[0], scores[-1]))
    return f"{middle} ({low} to {high})" if spread and low != high else middle


def tables() -> list[str]:
    def against(env: str, steps: int, method: str) -> list[str]:
        ours = rows_of(SCORES, env, method)
        scores = [cell(ours, policy, spread=True) for policy in ("greedy", "return")]
        return [f"`{env}`", f"{steps:,}", str(len(ours)), *scores]

    def peer(env: str) -> list[str]:
        return [cell(rows_of(PEER, env), x) or "not measured" for x in ("greedy", "return")]

    head, others = ["Task", "Steps", "Seeds", "Greedy", "Sampled"], ["a2c", "impala", "pqn"]
    ppo = [against(*task, "ppo") + peer(task[0]) for task in METHODS["ppo"].steps.items()]
    classic = [
        [f"`{env}`", *(cell(rows_of(SCORES, env, x), spread=True) for x in others)]
        for env in CLASSIC
    ]
    return [
        _markdown([*head, "SB3, greedy", "SB3, sampled"], ppo),
        _markdown(head, [against(*task, "ppo 0.2") for task in SPARSE.items()]),
        _markdown(["Task", *(METHODS[x].title for x in others)], classic),
        _markdown(head, [against(*task, "sac") for task in METHODS["sac"].steps.items()]),
    ]


def _markdown(head: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def draw(out: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(10, 8.5), dpi=100, layout="constrained")
    for env, axes in zip(METHODS["ppo"].steps, figure.subplots(4, 4).flat, strict=True):
        # Seeds finish at different updates, so the points at the very end hold only some.
        end = 0.99 * METHODS["ppo"].steps[env]
        for number, (method, colour) in enumerate(COLOURS.items()):
            if rows := [x for x in rows_of(CURVES, env, method) if int(x["env_steps"]) < end]:
                steps, low, median, high = np.array([list(r.values())[2:] for r in rows], float).T
                label = METHODS[method].title.replace("`", "")
                axes.plot(steps, median, color=colour, label=label, zorder=9 - number)
                axes.fill_between(steps, low, high, color=colour, alpha=0.2, linewidth=0)
        axes.set_title(env.rpartition(":")[2], fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.legend(handles=lines.values(), loc="outside upper center", ncols=5, frameon=False)
    figure.supxlabel("environment steps", fontsize="medium")
    figure.supylabel("return in training: median and quartiles over seeds", fontsize="medium")
    save_figure(figure, out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=["report", "measure"])
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    parser.add_argument("--envs", nargs="+")
    parser.add_argument("--seeds", type=int, help="by default 5, or 3 on envpool")
    options = parser.parse_args()
    for method in options.methods if options.command == "measure" else []:
        for env in METHODS[method].steps:
            if env in (options.envs or [env]) and not rows_of(SCORES, env, method):
                with tempfile.TemporaryDirectory() as folder:
                    measure(method, env, options.seeds, Path(folder) / "run")
    new = iter(tables())
    PAGE.write_text(re.sub(r"(?s)\| Task \|.*?(?=\n\n)", lambda _: next(new), PAGE.read_text()))
    draw(IMAGES / "scores.png")
    print(*tables(), sep="\n\n")


if __name__ == "__main__":
    main()
