"""Runs jaxrl, rejax and Stable-Baselines3 in turn on equal work, each in a process of its own.

    python experiments/peers/compare.py [--gpu | --count] [--only classic wide] [--out FILE.csv]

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
import venv
from operator import truediv
from pathlib import Path

from worker import CPU, GPU, Workload

from jaxrl.tuning.devices import usable_cores

HERE = Path(__file__).resolve().parent
HOME = HERE.parents[1] / ".peers"
FAIR = {"JAX_ENABLE_COMPILATION_CACHE": "false", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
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


def rejax_python(home: Path, cuda: bool) -> str:
    jax = f"jax{'[cuda13]' if cuda else ''}=={importlib.metadata.version('jax')}"
    return install(home / f"rejax{'-cuda' * cuda}", [jax, "rejax==0.1.3", "gymnax==0.0.9"])


def contestants(home: Path, cuda: bool, everyone: bool) -> dict[str, Contestant]:
    ours, cores = [sys.executable, str(HERE / "run_jaxrl.py")], str(usable_cores())
    counter = {"PYTHONPATH": str(HERE.parents[1])}
    field = {
        "rejax": ([rejax_python(home, cuda), str(HERE / "run_rejax.py")], counter),
        "jaxrl CLI": (ours, {"ROUTE": "default", "JAX_NUM_CPU_DEVICES": cores}),
    }
    if not everyone:
        return field
    sb3 = install(home / "sb3", ["torch==2.13.0"], ["stable-baselines3>=2.7,<3"])
    return field | {
        "jaxrl.train": (ours, {"ROUTE": "train"}),
        "Stable-Baselines3": ([sb3, str(HERE / "run_sb3.py")], {}),
    }


def start(contestant: Contestant, *arguments: str) -> subprocess.Popen:
    command, variables = contestant
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([*command, *arguments], env=os.environ | FAIR | variables, **pipes)


def reply(process: subprocess.Popen) -> dict:
    if not (line := process.stdout.readline()):
        sys.exit(f"{process.args[1]} failed: see its error above.")
    return json.loads(line)


def trial(process: subprocess.Popen, scored: bool = False) -> dict:
    print("score" if scored else "", file=process.stdin, flush=True)
    return reply(process)


def race(field: dict[str, Contestant], workload: Workload, repeats: int) -> list[dict]:
    """Compiles each contestant, then alternates their trials."""
    if workload.seeds > 1 or (workload.agent, workload.env) != ("ppo", "CartPole-v1"):
        field = {name: each for name, each in field.items() if name != "Stable-Baselines3"}
    with contextlib.ExitStack() as stack:
        processes, compiled = {}, {}
        for name, contestant in field.items():
            processes[name] = stack.enter_context(start(contestant, "time", json.dumps(workload)))
            compiled[name] = reply(processes[name])["compile_seconds"]
            trial(processes[name])  # untimed, so that nothing is left running or still to load
        trials = {name: [] for name in field}
        for repeat in range(repeats):
            for name, process in processes.items():
                trials[name].append(trial(process, scored=repeat == repeats - 1))
    speeds = {name: [each["steps_per_second"] for each in trials[name]] for name in field}
    return [
        {
            "contestant": name,
            "steps_per_second": round(statistics.median(speeds[name])),
            "lowest": round(min(speeds[name])),
            "highest": round(max(speeds[name])),
            # Within one round the machine is about equally busy, so ratios are taken first.
            "times_rejax": round(statistics.median(map(truediv, speeds[name], speeds["rejax"])), 2),
            "compile_seconds": round(compiled[name], 1),
            "final_return": round(trials[name][-1]["score"], 1),
        }
        for name in field
    ]


def count(field: dict[str, Contestant], workload: Workload) -> list[dict]:
    """What one update would launch on an H100. Each contestant compiles on a core of its own."""
    with contextlib.ExitStack() as stack:
        processes = {
            name: stack.enter_context(
                start(
                    (command, variables | {"JAX_PLATFORMS": "cpu"}), "count", json.dumps(workload)
                )
            )
            for name, (command, variables) in field.items()
        }
        found = {name: reply(process) for name, process in processes.items()}
    kept = "operations", "host_launches", "compile_seconds", "program_bytes"
    return [
        {"contestant": name, **{key: round(each[key]) for key in kept if key in each}}
        for name, each in found.items()
    ]


def report(rows: list[dict], out: Path | None) -> None:
    """Shows the latest row, and writes all, so that a run that is cut short loses nothing."""
    print(", ".join(f"{key} {value}" for key, value in rows[-1].items()), flush=True)
    if out:
        with open(out, "w", newline="") as file:
            columns = list({key: None for row in rows for key in row})
            writer = csv.DictWriter(file, columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--gpu", action="store_true", help="time the GPU workloads, beside rejax")
    mode.add_argument("--count", action="store_true", help="count their launches, with no GPU")
    parser.add_argument("--rehearse", action="store_true", help="shorten them, and need no GPU")
    parser.add_argument("--only", nargs="*", choices=list(CPU | GPU))
    parser.add_argument("--repeats", type=int, help="trials of each workload: 11, or 3 with --gpu")
    parser.add_argument("--home", type=Path, default=HOME)
    parser.add_argument("--out", type=Path, help="a CSV file for the figures")
    options = parser.parse_args()
    for_gpu = options.gpu or options.count
    workloads = GPU if for_gpu else CPU
    cuda = options.count or (options.gpu and not options.rehearse)
    field, rows = contestants(options.home, cuda, everyone=not for_gpu), []
    repeats = options.repeats or (1 if options.rehearse else 3 if options.gpu else 11)
    for name in options.only or workloads:
        workload = (CPU | GPU | workloads)[name]
        if options.rehearse:
            workload = workload._replace(seeds=min(workload.seeds, 2), iterations=1)
        for result in count(field, workload) if options.count else race(field, workload, repeats):
            rows.append({"workload": name, **result})
            report(rows, options.out)


if __name__ == "__main__":
    main()
