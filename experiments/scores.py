"""The scores of the A2C and PPO presets over many seeds, beside published ones.

    python experiments/scores.py report
    python experiments/scores.py measure [--agents ppo] [--envs CartPole-v1 ...] [--seeds K]

`report` rebuilds the table in docs/scores.md and its figure from experiments/results/scores*.csv.
`measure` first trains again, and replaces those tasks' rows.
"""

import argparse
import re
import time
from pathlib import Path

import numpy as np
from tables import IMAGES, RESULTS, Row, read, replace_rows

import jaxrl
from jaxrl.runs.output.aggregates import interquartile_mean
from jaxrl.runs.output.figures import save_figure
from jaxrl.runs.store.metrics import read_metrics

PAGE = IMAGES.parent / "scores.md"
SCORES, CURVES = RESULTS / "scores.csv", RESULTS / "scores_curves.csv"
TASKS = RESULTS / "scores_tasks.csv"  # what is measured, and the published figures
TASK = ("agent", "env", "steps")
EPISODES, POINTS = 256, 20


def measure(task: Row, seeds: int, out: Path) -> None:
    name, steps = {key: task[key] for key in TASK}, int(task["steps"])
    folder = out / "-".join(name.values())
    settings = {"steps": steps, "eval_episodes": EPISODES, "log_every": steps // POINTS}
    seed = int(task["first_seed"])
    summary = jaxrl.runs.run(task["agent"], task["env"], folder, seed=seed, seeds=seeds, **settings)
    if unfinished := [run for run in summary["runs"] if run["status"] != "finished"]:
        raise SystemExit(f"{folder}: seed {unfinished[0]['seed']} {unfinished[0]['status']}.")
    scores = [
        name
        | {"seed": run["seed"]}
        | {"sampled": f"{run['eval']['return']:.2f}"}
        | {"greedy": f"{run['eval_greedy']['return']:.2f}"}
        for run in summary["runs"]
    ]
    replace_rows(SCORES, scores, TASK)
    replace_rows(CURVES, [name | point for point in curve(folder)], TASK)


def curve(folder: Path) -> list[Row]:
    """The quartiles over seeds of the training return, at each log point where an episode ended."""
    rows, points = read_metrics(folder / "metrics.csv")[1], []
    for update in sorted({int(row["update"]) for row in rows}):
        logged = [(r["env_steps"], r["episode_return"]) for r in rows if int(r["update"]) == update]
        steps, returns = np.array(logged, float).T
        if np.isfinite(returns).any():
            quartiles = np.nanpercentile(returns, [25, 50, 75]).round(1)
            named = dict(zip(("low", "median", "high"), quartiles, strict=True))
            points.append({"env_steps": round(steps.mean()), **named})
    return points


def rows_of(task: Row, path: Path) -> list[Row]:
    return [row for row in read(path) if all(row[key] == task[key] for key in TASK)]


def table() -> str:
    lines = [
        "| Environment | Agent | Steps | Seeds | IQM | 95% interval | Median | Published |",
        "|---|---|---|---|---|---|---|---|",
    ]
    for task in read(TASKS):
        scores = np.array([row[task["policy"]] for row in rows_of(task, SCORES)], float)
        figures = ["not measured", "", ""]
        if len(scores):
            middle, low, high = interquartile_mean([scores])
            figures = [f"**{middle:.1f}**", f"{low:.1f} to {high:.1f}", f"{np.median(scores):.1f}"]
        place = task["env"], task["agent"].upper(), f"{int(task['steps']):,}", str(len(scores))
        lines.append(f"| {' | '.join([*place, *figures, task['published']])} |")
    return "\n".join(lines)


def draw(out: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    longest = {
        (t["env"], t["agent"]): t for t in sorted(read(TASKS), key=lambda t: int(t["steps"]))
    }
    envs = list(dict.fromkeys(task["env"] for task in read(TASKS)))
    figure = Figure(figsize=(10, 7), dpi=100, layout="constrained")
    for env, axes in zip(envs, figure.subplots(3, 3).flat, strict=True):
        for agent, colour in (("ppo", "C0"), ("a2c", "C1")):
            if (env, agent) in longest and (rows := rows_of(longest[env, agent], CURVES)):
                steps, low, median, high = np.array([list(r.values())[3:] for r in rows], float).T
                axes.plot(steps, median, color=colour, label=agent.upper())
                axes.fill_between(steps, low, high, color=colour, alpha=0.2, linewidth=0)
        axes.set_title(env, fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
    figure.axes[0].legend(frameon=False)
    figure.supxlabel("environment steps", fontsize="medium")
    figure.supylabel("return in training: median and quartiles over seeds", fontsize="medium")
    save_figure(figure, out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=["report", "measure"])
    for key in ("agent", "env"):
        names = list(dict.fromkeys(task[key] for task in read(TASKS)))
        parser.add_argument(f"--{key}s", nargs="+", choices=names, default=names)
    parser.add_argument("--seeds", type=int, help="by default 10, and 3 on MinAtar")
    parser.add_argument("--out", type=Path, default=Path(time.strftime("runs/scores-%m%d-%H%M%S")))
    options = parser.parse_args()
    for task in read(TASKS) if options.command == "measure" else []:
        if task["agent"] in options.agents and task["env"] in options.envs:
            measure(task, options.seeds or int(task["seeds"]), options.out)
    PAGE.write_text(
        re.sub(
            r"\| Environment \| Agent .*?(?=\n\n)", table(), PAGE.read_text(), count=1, flags=re.S
        )
    )
    draw(IMAGES / "scores.png")
    print(table())


if __name__ == "__main__":
    main()
