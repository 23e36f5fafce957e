"""The `jaxrl eval` command."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from jaxrl.cli import DONE, flags
from jaxrl.cli.report import describe, print_table
from jaxrl.errors import warn
from jaxrl.runs.config.plan import seeded_env
from jaxrl.runs.config.run_settings import RunSettings
from jaxrl.runs.config.seeding import seeded
from jaxrl.runs.output.display import evaluating, warn_if_cut
from jaxrl.runs.output.video import record
from jaxrl.runs.store.folder import Folder
from jaxrl.runs.store.loading import trained_runs
from jaxrl.settings import settings_of
from jaxrl.training import evaluate


@dataclasses.dataclass(kw_only=True)
class Eval(flags.Stored):
    """Evaluate a trained agent on new episodes, and print means with 95% confidence intervals."""

    episodes: int | None = None
    """The number of episodes. The default is 128, or fewer for slow environments."""
    greedy: bool = False
    """Take the most likely action instead of sampling."""
    best: bool = False
    """Use the best checkpoint instead of the latest."""
    run: int | None = None
    """Evaluate only the run with this number, if the folder holds several."""
    seed: int = 0
    """The random seed of the evaluation episodes."""
    video: str | None = None
    """Also write one episode of the first run to this GIF."""
    eval_max_length: int | None = None
    """Cut episodes off after this many steps. The default is the run's own setting."""
    env_option: flags.Pairs = dataclasses.field(default_factory=list)
    """Change an option of the environment."""


def main(arguments: Sequence[str]) -> int:
    options = flags.parse(Eval, "eval", arguments)
    key = jax.random.key(seed := settings_of(RunSettings)["seed"].parse(options.seed))
    changes = {f"env.{name}": x for name, x in flags.env_options(options.env_option).items()}
    rows: list[list[str]] = []
    folder = Folder(options.folder)
    config = folder.read_config(options.agent, options.env)
    if options.eval_max_length is not None:
        config = config.updated(eval_max_length=options.eval_max_length)
    limit = config.run.eval_max_length
    for run, state in trained_runs(folder, config, options.run, options.best, warn):
        env = seeded_env(config, run.overrides | changes, config.run.seed) if changes else run.env
        episodes = env.eval_episodes if options.episodes is None else options.episodes
        if options.video and not rows:
            with seeded(seed, 0):
                record(run.agent, state, env, key, options.video, greedy=options.greedy)
        with seeded(seed, 0), evaluating(warn, limit):
            played = evaluate(
                run.agent, state, env, key, episodes, greedy=options.greedy, max_length=limit
            )
            scores = jax.device_get(played)
        warn_if_cut(scores["length"], limit)
        names = ["return", *sorted(set(scores) - {"return"})]
        place = [
            str(run.number),
            f"{run.seed} {describe(run.overrides)}",
            f"{int(state.env_steps):,}",
        ]
        rows.append([*place, *(_with_interval(scores[name]) for name in names)])
    policy = "greedy" if options.greedy else "sampled"
    print(f"Mean of {episodes} {policy} episodes, with its 95% confidence interval:")
    print_table(["run", "seed", "steps", *names], rows)
    if options.video:
        print(f"Wrote {options.video}")
    return DONE


def _with_interval(values: np.ndarray) -> str:
    """Student's interval for the mean."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return f"{values.mean():.4g}"
    half = stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / np.sqrt(len(values))
    return f"{values.mean():.4g} +/- {half:.2g}"
