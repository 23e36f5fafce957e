"""The settings for how long a run is, where it trains, and what it records."""

from typing import Literal

from jaxrl.settings import Settings, settings_of, static
from jaxrl.training.evaluation import MAX_LENGTH
from jaxrl.tuning.choice import TuningName


class RunSettings(Settings):
    """The settings of a run that belong neither to its agent nor to its environment."""

    steps: int = static(
        1_000_000, "The number of environment steps for each run, not counting reset steps.", low=1
    )
    seed: int = static(0, "The random seed of the first run.", low=0, below=2**31)
    seeds: int = static(
        1, "The number of seeds to train together in one program.", low=1, high=100_000
    )
    devices: int | None = static(
        None,
        "The number of devices; none uses one, or on a CPU as many cores as speed training up.",
        low=1,
    )
    auto_devices: bool = static(
        False, "Use fewer devices if some are missing or their number does not divide the batch."
    )
    tuning: TuningName | None = static(
        None,
        "The speed optimisations to use; plain turns them all off, and none uses what `jaxrl "
        "bench --tune` found.",
    )
    wave_size: int | None = static(
        None,
        "The maximum number of runs in one program; none means as many as fit in memory.",
        low=1,
    )
    log_every: int | None = static(
        None, "The number of steps between rows of metrics.csv; none gives 100 rows.", low=1
    )
    checkpoint_every: int | None = static(
        None, "The number of steps between checkpoints; none saves about twice a minute.", low=1
    )
    eval_every: int | None = static(
        None, "The number of steps between evaluations during training.", low=1
    )
    eval_episodes: int | None = static(
        None,
        "The number of episodes in an evaluation; none means 128, or fewer for slow environments.",
        low=1,
        high=1_000_000,
    )
    reuse: str | None = static(
        None,
        "A run folder whose trained agent replaces the earlier stages of an agent such as I2A.",
    )
    tensorboard: bool = static(True, "Write TensorBoard event files.")
    init_from: str | None = static(
        None, "A run folder whose parameters and observation statistics this run starts from."
    )
    track: Literal["wandb", "mlflow"] | None = static(
        None, "Also send the metrics to this tracker. A config file cannot turn this on."
    )
    eval_max_length: int = static(
        MAX_LENGTH, "Cut evaluation episodes off after this many steps.", low=1, below=2**31
    )
    count_idle_steps: bool = static(
        False, "Count reset and padding steps toward steps, so that the number of updates is fixed."
    )
    zip_sweep: bool = static(
        False, "Pair the swept settings' values by position instead of trying every combination."
    )
    teacher: str | None = static(
        None, "The teacher for dagger: a run folder, or my_module:function."
    )
    dataset: str | None = static(None, "The data for bc: a .npz file of observations and actions.")


RARE = ("zip_sweep", "teacher", "dataset")  # a config lists these only where they are set
# These settings were added later, so a user's agent may already have one of the same name. Add
# every new run setting here.
LATER = (
    *("auto_devices", "tuning", "init_from", "track", "eval_max_length"),
    *("image_layout", "worker_processes", "count_idle_steps"),
    *RARE,
)


def flat_names(agent: type, group: type = RunSettings) -> dict[str, str]:
    """Maps each setting of `group` to its name in the flat table of all settings.

    If the agent has a setting of the same name, the group's setting gets the prefix `run_`.
    """
    taken = settings_of(agent).keys() & set(LATER)
    return {name: f"run_{name}" if name in taken else name for name in settings_of(group)}
