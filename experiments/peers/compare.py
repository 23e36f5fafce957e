"""Runs jaxrl, rejax and Stable-Baselines3 in turn on equal work, each in a process of its own.

    python experiments/peers/compare.py [--gpu] [--only classic wide] [--out FILE.csv]

The peers are installed under .peers/ on first use. Run it on an otherwise idle machine.
"""

import argparse
import contextlib
import csv
import importlib.metadata
import json
import os
import statistics
import subprocess
import sys
import time
import venv
from pathlib import Path

from worker import CPU, GPU, Workload

from jaxrl.training.compiler import usable_cores

HERE = Path(__file__).resolve().parent
SPLIT = "jaxrl CLI, a device per core"
Contestant = tuple[list[str], dict[str, str]]  # a command and its environment variables


def install(home: Path, *rounds: list[str]) -> str:
    """The Python of an environment that holds these packages."""
    python, done = home / "bin" / "python", home / "installed.json"
    if not done.exists() or done.read_text() != json.dumps(rounds):
        print(f"Installing {home.name}", flush=True)
        venv.create(home, with_pip=True, clear=True, symlinks=True)
        for packages in rounds:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        done.write_text(json.dumps(rounds))
    return str(python)


def contestants(home: Path, cuda: bool) -> dict[str, Contestant]:
    jax = f"jax{'[cuda13]' if cuda else ''}=={importlib.metadata.version('jax')}"
    rejax = install(home / "rejax", [jax, "rejax==0.1.3", "gymnax==0.0.9"])
    sb3 = install(home / "sb3", ["torch==2.13.0"], ["stable-baselines3>=2.7,<3"])
    ours, cores = [sys.executable, str(HERE / "run_jaxrl.py")], str(usable_cores())
    return {
        "rejax": ([rejax, str(HERE / "run_rejax.py")], {}),
        "jaxrl.train": (ours, {"ROUTE": "train"}),
        "jaxrl.train in a jit with no options": (ours, {"ROUTE": "jit"}),
        "jaxrl CLI": (ours, {"ROUTE": "default", "JAX_NUM_CPU_DEVICES": cores}),
        SPLIT: (ours, {"ROUTE": cores, "JAX_NUM_CPU_DEVICES": cores}),
        "Stable-Baselines3": ([sb3, str(HERE / "run_sb3.py")], {}),
    }


def start(contestant: Contestant, *arguments: str) -> subprocess.Popen:
    command, variables = contestant
    fair = {"JAX_ENABLE_COMPILATION_CACHE": "false", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([*command, *arguments], env=os.environ | fair | variables, **pipes)


def reply(process: subprocess.Popen) -> dict:
    if not (line := process.stdout.readline()):
        sys.exit(f"{process.args[1]} failed: see its error above.")
    return json.loads(line)


def race(field: dict[str, Contestant], workload: Workload, repeats: int) -> list[dict]:
    """Compiles each contestant, then alternates their trials."""
    if workload.seeds > 1 or "MinAtar" in workload.env:
        field = {name: each for name, each in field.items() if name != "Stable-Baselines3"}
    if workload.seeds > 1:  # the command line spreads seeds over the cores by itself
        field = {name: each for name, each in field.items() if name != SPLIT}
    with contextlib.ExitStack() as stack:
        processes, compiled = {}, {}
        for name, contestant in field.items():
            processes[name] = stack.enter_context(start(contestant, "time", json.dumps(workload)))
            compiled[name] = reply(processes[name])["compile_seconds"]
        trials = {name: [] for name in field}
        for repeat in range(repeats):
            for name, process in processes.items():
                print("score" if repeat == repeats - 1 else "", file=process.stdin, flush=True)
                trials[name].append(reply(process))
    speeds = {name: [trial["steps_per_second"] for trial in trials[name]] for name in field}
    return [
        {
            "contestant": name,
            "steps_per_second": round(statistics.median(speeds[name])),
            "lowest": round(min(speeds[name])),
            "highest": round(max(speeds[name])),
            "times_rejax": round(
                statistics.median(speeds[name]) / statistics.median(speeds["rejax"]), 2
            ),
            "compile_seconds": round(compiled[name], 1),
            "final_return": round(trials[name][-1]["score"], 1),
        }
        for name in field
    ]


def cold_starts(field: dict[str, Contestant], seeds: int) -> list[dict]:
    """The median seconds from starting Python to solving CartPole with the classic settings."""
    results = {name: [] for name in field if "CLI" not in name and "jit" not in name}
    for seed in range(seeds):
        for name, found in results.items():
            began = time.perf_counter()
            with start(field[name], "solve", json.dumps(CPU["classic"]), str(seed)) as process:
                found.append((reply(process)["steps"], time.perf_counter() - began))
    medians = {name: map(statistics.median, zip(*r, strict=True)) for name, r in results.items()}
    return [
        {"contestant": name, "steps_to_solve": steps, "seconds_to_solve": round(seconds, 1)}
        for name, (steps, seconds) in medians.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpu", action="store_true", help="use the GPU workloads and packages")
    parser.add_argument("--rehearse", action="store_true", help="shorten them, and need no GPU")
    parser.add_argument("--only", nargs="*", choices=[*(CPU | GPU), "cold-start"])
    parser.add_argument("--repeats", type=int, default=7, help="trials of each workload")
    parser.add_argument("--cold-seeds", type=int, default=3)
    parser.add_argument("--home", type=Path, default=HERE.parents[1] / ".peers")
    parser.add_argument("--out", type=Path, help="a CSV file for the figures")
    options = parser.parse_args()
    workloads = GPU if options.gpu else CPU
    field = contestants(options.home, cuda=options.gpu and not options.rehearse)
    if options.gpu:
        del field[SPLIT]
    rows = []
    for name in [*workloads, "cold-start"] if options.only is None else options.only:
        if name == "cold-start":
            results = cold_starts(field, options.cold_seeds)
        else:
            workload = (CPU | GPU | workloads)[name]
            if options.rehearse:
                workload = workload._replace(seeds=min(workload.seeds, 2), iterations=1)
            results = race(field, workload, options.repeats)
        for result in results:
            rows.append({"workload": name, **result})
            print(", ".join(f"{key} {value}" for key, value in rows[-1].items()), flush=True)
    if options.out:
        with open(options.out, "w", newline="") as file:
            columns = list({key: None for row in rows for key in row})
            writer = csv.DictWriter(file, columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


if __name__ == "__main__":
    main()
