"""The `jaxrl bench` command."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jaxrl.cli import DONE, flags
from jaxrl.cli.report import print_table
from jaxrl.cli.startup import find_local_code
from jaxrl.cli.train_command import Task
from jaxrl.errors import BadInput
from jaxrl.runs.config.layers import Config, known_settings, read_config, resolve
from jaxrl.runs.config.machine import tuning_for, without_choices
from jaxrl.runs.config.naming import agent_class
from jaxrl.runs.config.plan import Placement
from jaxrl.runs.execute.benchmark import count, measure, plan_trials
from jaxrl.runs.execute.contest import hold_contest
from jaxrl.runs.execute.teaching import with_teacher
from jaxrl.runs.output.figures import new_figure, picture_format, save_figure
from jaxrl.runs.store.folder import write_json
from jaxrl.runs.store.summary import system
from jaxrl.runs.store.tuned import store_winner, with_winner
from jaxrl.settings import Setting
from jaxrl.tuning.choice import using
from jaxrl.tuning.launches import absent_device

_LISTS = {
    "num_envs": "The numbers of parallel environments to try.",
    "seeds": "The numbers of seeds to try. The seeds of a trial train in one program.",
}
_OWN = {
    **{n: Setting(n, tuple[int, ...], (), {"doc": doc, "low": 1}) for n, doc in _LISTS.items()},
    "steps": Setting(
        "steps", int, None, {"doc": "Steps per trial; none means about one second.", "low": 1}
    ),
    "repeats": Setting("repeats", int, 5, {"doc": "The number of timed trials.", "low": 1}),
    "split": Setting(
        "split", bool, True, {"doc": "Also time the environment, acting and learning separately."}
    ),
}


@dataclasses.dataclass(kw_only=True)
class Bench(Task):
    """Time the program that `jaxrl train` would run with the same settings."""

    json: str | None = None
    """Write the measurements, versions and hardware to this JSON file."""
    plot: str | None = None
    """Plot speed against batch size in this image file."""
    profile: str | None = None
    """Write a JAX profiler trace to this folder."""
    compile_for: str | None = None
    """Count an update's GPU launches on this hardware (h100) instead of timing. Needs no GPU."""
    tune: bool = False
    """Time each choice of optimisations and devices, and keep the fastest for `jaxrl train`."""


def main(arguments: Sequence[str]) -> int:
    agent, arguments = flags.split_agent("bench", arguments)
    groups = known_settings(agent_class(agent))
    del groups["agent"]["num_envs"]
    used = ("seed", "devices", "tuning")
    groups["run"] = _OWN | {name: x for name, x in groups["run"].items() if name in used}
    options, given = flags.parse_with_settings(Bench, groups, f"bench {agent}", arguments)
    asked = {*given, *(["plot"] if options.plot else []), *(["profile"] if options.profile else [])}
    own = {n: s.parse(given.pop(n)) if n in given else s.default for n, s in _OWN.items()}
    _check_modes(options, asked)
    if options.plot:
        picture_format(Path(options.plot))
    jax.config.update("jax_enable_compilation_cache", False)  # it would hide the compile time
    if options.compile_for:
        jax.config.update("jax_platforms", "cpu")  # or the CUDA plugin would look for a driver
    device = absent_device(options.compile_for) if options.compile_for else None

    file = read_config(options.config) if options.config else {}
    file.pop("sweep", None)
    if options.tune or options.compile_for:  # ignore the choices recorded by a stored run
        file = without_choices(file)
    common = {**given, "env_options": flags.env_options(options.env_option)}
    shapes = itertools.product(*([{name: n} for n in sorted(own[name])] or [{}] for name in _LISTS))
    configs = [
        resolve(agent, options.env, preset=options.preset, file=file, flags=common | envs | seeds)
        for envs, seeds in shapes
    ]
    find_local_code(teacher=configs[0].run.teacher if "teacher" in given else None)
    configs = [with_teacher(each, is_trusted="teacher" in given) for each in configs]
    is_timed = device is None and not options.tune
    plans = [
        (each, plan_trials(each)) for each in (map(with_winner, configs) if is_timed else configs)
    ]
    about = system()
    hardware = f"compiled for {options.compile_for}" if device else about["device"]["kind"]
    print(f"{agent} on {configs[0].env}; {hardware}, jax {jax.__version__}", flush=True)
    if device is not None:
        results = [_count(*plan, device) for plan in plans]
        _print(results, "These are counts for one update. Nothing was timed.")
    elif options.tune:
        results = [row for plan in plans for row in _tune(*plan, own["steps"], own["repeats"])]
    else:
        how = {name: own[name] for name in ("steps", "repeats", "split")}
        results = [_time(*plan, **how, profile=options.profile) for plan in plans]
        _print(results, "kernels: operations in one pass of the rollout / of the optimiser")
    if options.json:
        task = {"agent": agent, "env": configs[0].env, "settings": configs[0].values}
        write_json(Path(options.json), {**task, **about, "results": results})
    if options.plot:
        _draw(results, Path(options.plot))
    return DONE


def _check_modes(options: Bench, asked: set[str]) -> None:
    if options.tune and options.compile_for:
        raise BadInput("--tune needs the device itself, so leave --compile-for out.")
    mode, idle = "--tune", {"tuning", "split", "plot", "profile"} if options.tune else set()
    if options.compile_for:
        mode, idle = "--compile-for", {"devices", "steps", "repeats", "split", "plot", "profile"}
    if unused := sorted(asked & idle):
        raise BadInput(f"--{unused[0]} has no effect with {mode}. Leave it out.")


def _time(config: Config, placement: Placement, **how: Any) -> dict[str, Any]:
    with using(tuning_for(config)):
        return measure(*placement, **how)


def _count(config: Config, placement: Placement, device: Any) -> dict[str, Any]:
    with using(tuning_for(config, "gpu")):
        return count(placement.runs, device)


def _tune(
    config: Config, placement: Placement, steps: int | None, repeats: int
) -> list[dict[str, Any]]:
    field, winner = hold_contest(config, placement, steps, repeats)
    print_table(
        ["tuning", "devices", "steps/s", "error", ""],
        (
            [
                each.settings["tuning"],
                str(each.settings["devices"]),
                f"{each.speed:,.0f}" if each.speeds else "-",
                f"{each.error:.1e}",
                "chosen" if each is winner else each.verdict,
            ]
            for each in field
        ),
    )
    print(
        "error: the relative difference between the first parameter update and that of --tuning "
        "plain"
    )
    print(f"`jaxrl train` will use the choice, which is in {store_winner(config, winner.settings)}")
    return [
        each.settings
        | {"steps_per_second": each.speed, "error": each.error, "verdict": each.verdict}
        | {"chosen": each is winner}
        for each in field
    ]


def _print(results: list[dict[str, Any]], footnote: str) -> None:
    rows = [_cells(result) for result in results]
    print_table(list(rows[0]), (list(row.values()) for row in rows))
    print(footnote)


def _cells(r: dict[str, Any]) -> dict[str, str]:
    """Returns one table row, of timings or of counts."""
    shape = {"envs x steps": f"{r['num_envs']} x {r['rollout_length']}", "seeds": str(r["seeds"])}
    costs = {
        "compile": f"{r['compile_seconds']:.1f} s",
        "program": f"{r['program_bytes'] / 2**20:,.1f} MiB",
    }
    if "operations" in r:
        counts = {"operations": f"{r['operations']:,}", "host launches": f"{r['host_launches']:,}"}
        return shape | counts | costs
    return {
        **shape,
        "devices": str(r["devices"]),
        "steps/s": f"{r['steps_per_second']:,.0f}",
        "range": f"{r['steps_per_second_min']:,.0f} to {r['steps_per_second_max']:,.0f}",
        **costs,
        "peak so far": f"{r['peak_memory_bytes'] / 2**20:,.0f} MiB",
        **{name: f"{share:.0%}" for name, share in r.get("split", {}).items()},
        "kernels": " / ".join(str(count or "-") for count in r["kernels"].values()),
    }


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
