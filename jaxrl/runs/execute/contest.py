"""`jaxrl bench --tune`, which checks each choice of optimisations and devices, then times it."""

import dataclasses
import statistics
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.errors import BadInput
from jaxrl.runs.config.layers import Config, Run
from jaxrl.runs.config.machine import devices_for
from jaxrl.runs.config.plan import Placement
from jaxrl.runs.execute.benchmark import Stopwatch
from jaxrl.training.trainer import iterations_for
from jaxrl.tuning.choice import PLAIN, using, variants
from jaxrl.tuning.devices import free_devices

# The largest allowed relative difference between a candidate's parameter update and the update
# without optimisations.
TOLERANCE = {"float32": 0.05, "bfloat16": 0.25}
MARGIN = 1.03  # a smaller lead over the default is treated as noise


@dataclasses.dataclass
class Candidate:
    settings: dict[str, Any]  # tuning and devices
    watch: Stopwatch | None = None
    error: float = np.nan
    speeds: list[float] = dataclasses.field(default_factory=list)
    verdict: str = ""  # why the candidate was rejected, or empty if it was not

    @property
    def speed(self) -> float:
        return statistics.median(self.speeds) if self.speeds else 0.0


class Reference(NamedTuple):
    """The result of training without optimisations, up to the first change of a parameter."""

    iterations: int
    change: np.ndarray


def hold_contest(
    config: Config, placement: Placement, steps: int | None, repeats: int
) -> tuple[list[Candidate], Candidate]:
    """Times the candidates, and returns all of them (the default first) and the winner."""
    runs, run = placement.runs, placement.runs[0]
    field = [Candidate(settings) for settings in _candidates(config, placement)]
    references: dict[int, Reference] = {}
    for candidate in field:
        # Each device shuffles its own samples, so results are comparable only on equal numbers of
        # devices.
        if (devices := candidate.settings["devices"]) not in references:
            with using(PLAIN):
                references[devices] = _reference(Stopwatch(runs, devices), config, run)
        _qualify(candidate, config, runs, references[devices])
    running = [(each, each.watch) for each in field if each.watch and not each.verdict]
    if not running:
        raise RuntimeError(f"No candidate qualified. The default {field[0].verdict}")
    iterations = iterations_for(run.agent, run.env, steps) if steps else running[0][1].calibrate()
    for _ in range(repeats):  # interleaved, so that a slow period affects all candidates equally
        for candidate, watch in running:
            valid, seconds = watch.run(iterations)
            candidate.speeds.append(valid / seconds)
    first, fastest = running[0][0], max(field, key=lambda each: each.speed)
    return field, fastest if fastest.speed > MARGIN * first.speed else first


def _candidates(config: Config, placement: Placement) -> list[dict[str, Any]]:
    """Returns each choice of optimisations on each number of devices that is worth trying."""
    runs, counts = placement.runs, [placement.devices]
    if config.run.devices is None and free_devices(None, runs[0].env.on_host):
        limits = (config.updated(devices=n, auto_devices=True) for n in (1, jax.device_count()))
        counts += [devices_for(limit, runs) for limit in limits]
    names = [name for name in variants() if name != "plain"]
    return [{"tuning": name, "devices": n} for n in dict.fromkeys(counts) for name in names]


def _reference(watch: Stopwatch, config: Config, run: Run) -> Reference:
    """Trains until a parameter changes.

    An agent such as SAC changes none in its first updates, and every candidate would agree with
    that.
    """
    start, total = watch.weights(), iterations_for(run.agent, run.env, config.run.steps)
    for iteration in range(total):
        watch.step(iteration, total)
        if (change := watch.weights() - start).any():
            return Reference(iteration + 1, change)
    raise BadInput(
        f"No parameter changes in the {config.run.steps:,} steps of this run, so --tune cannot "
        "check its candidates. Raise --steps, or use a learning rate above 0."
    )


def _qualify(candidate: Candidate, config: Config, runs: list[Run], reference: Reference) -> None:
    total = iterations_for(runs[0].agent, runs[0].env, config.run.steps)
    try:
        with using(variants()[candidate.settings["tuning"]]):
            watch = candidate.watch = Stopwatch(runs, candidate.settings["devices"])
        start = watch.weights()
        for iteration in range(reference.iterations):
            watch.step(iteration, total)
    except jax.errors.JaxRuntimeError as error:  # an option that this XLA or driver refuses
        candidate.verdict = f"failed: {str(error).splitlines()[0][:100]}"
        return
    distance = np.linalg.norm(watch.weights() - start - reference.change)
    candidate.error = float(distance / np.linalg.norm(reference.change))
    if not candidate.error <= TOLERANCE[config.values.get("precision", "float32")]:
        candidate.verdict = "disagrees with the plain form"
