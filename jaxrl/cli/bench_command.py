"""`jaxrl bench`."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jaxrl.cli import DONE, flags
from jaxrl.cli.report import print_table
from jaxrl.cli.train_command import Task
from jaxrl.runs.benchmark import checked_runs, measure
from jaxrl.runs.config import known_settings, read_config, resolve
from jaxrl.runs.folder import write_json
from jaxrl.runs.naming import agent_class
from jaxrl.runs.plotting import new_figure, picture_format, save_figure
from jaxrl.runs.summary import system
from jaxrl.settings import Setting

_LISTS = {
    "num_envs": "Numbers of environments to try.",
    "seeds": "Numbers of seeds to try, each in one program.",
}
_OWN = {
    **{n: Setting(n, tuple[int, ...], (), {"doc": doc, "low": 1}) for n, doc in _LISTS.items()},
    "steps": Setting(
        "steps", int, None, {"doc": "Steps in a trial; none runs a second.", "low": 1}
    ),
    "repeats": Setting("repeats", int, 5, {"doc": "Timed trials.", "low": 1}),
    "split": Setting("split", bool, True, {"doc": "Time environment, acting and learning apart."}),
}


@dataclasses.dataclass(kw_only=True)
class Bench(Task):
    """Time the program that `jaxrl train` would run with the same settings."""

    json: str | None = None
    """Write the figures, versions and hardware to this file."""
    plot: str | None = None
    """Draw speed against batch size in this picture."""
    profile: str | None = None
    """Write a JAX trace to this folder."""


def main(arguments: Sequence[str]) -> int:
    agent, arguments = flags.split_agent("bench", arguments)
    groups = known_settings(agent_class(agent))
    del groups["agent"]["num_envs"]
    groups["run"] = _OWN | {name: groups["run"][name] for name in ("seed", "devices")}
    options, given = flags.parse_with_settings(Bench, groups, f"bench {agent}", arguments)
    own = {n: s.parse(given.pop(n)) if n in given else s.default for n, s in _OWN.items()}
    if options.plot:
        picture_format(Path(options.plot))
    jax.config.update("jax_enable_compilation_cache", False)  # it would hide the compile time

    file = read_config(options.config) if options.config else {}
    file.pop("sweep", None)
    common = {**given, "env_options": flags.env_options(options.env_option)}
    shapes = itertools.product(*([{name: n} for n in sorted(own[name])] or [{}] for name in _LISTS))
    configs = [
        resolve(agent, options.env, preset=options.preset, file=file, flags=common | envs | seeds)
        for envs, seeds in shapes
    ]
    plans = [(checked_runs(config), config.run.devices) for config in configs]
    how = {name: own[name] for name in ("steps", "repeats", "split")}
    results = [measure(runs, devices, **how, profile=options.profile) for runs, devices in plans]

    about = system()
    print(f"{agent} on {configs[0].env}; {about['device']['kind']}, jax {jax.__version__}")
    _print(results)
    if options.json:
        task = {"agent": agent, "env": configs[0].env, "settings": configs[0].values}
        write_json(Path(options.json), {**task, **about, "results": results})
    if options.plot:
        _draw(results, Path(options.plot))
    return DONE


def _print(results: list[dict[str, Any]]) -> None:
    rows = [
        {
            "envs x steps": f"{r['num_envs']} x {r['rollout_length']}",
            "seeds": str(r["seeds"]),
            "devices": str(r["devices"]),
            "steps/s": f"{r['steps_per_second']:,.0f}",
            "range": f"{r['steps_per_second_min']:,.0f} to {r['steps_per_second_max']:,.0f}",
            "compile": f"{r['compile_seconds']:.1f} s",
            "program": f"{r['program_bytes'] / 2**20:,.1f} MiB",
            "peak so far": f"{r['peak_memory_bytes'] / 2**20:,.0f} MiB",
            **{name: f"{share:.0%}" for name, share in r.get("split", {}).items()},
            "kernels": " / ".join(str(count or "-") for count in r["kernels"].values()),
        }
        for r in results
    ]
    print_table(list(rows[0]), (list(row.values()) for row in rows))
    print("kernels: operations launched for each environment step / each optimiser step")


def _draw(results: list[dict[str, Any]], out: Path) -> None:
    figure, axes = new_figure()
    across, lines = _LISTS if len({r["num_envs"] for r in results}) > 1 else reversed(_LISTS)
    for value in sorted({r[lines] for r in results}):
        line = sorted((r for r in results if r[lines] == value), key=lambda r: r[across])
        sizes = [r[across] for r in line]
        middle, low, high = (
            [r[f"steps_per_second{s}"] for r in line] for s in ("", "_min", "_max")
        )
        axes.plot(sizes, middle, marker="o", label=f"{lines} = {value}")
        axes.fill_between(sizes, low, high, alpha=0.2, linewidth=0)
    ticks = sorted({r[across] for r in results})
    axes.set(xscale="log", xlabel=across, ylabel="steps per second", ylim=(0, None))
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.legend(frameon=False)
    save_figure(figure, out)
