"""How long a run is, where it trains, and what it records."""

from typing import Literal

from jaxrl.settings import Settings, settings_of, static
from jaxrl.training.evaluation import MAX_LENGTH
from jaxrl.tuning.choice import TuningName


class RunSettings(Settings):
    """The settings of a run that belong neither to its agent nor to its environment."""

    steps: int = static(1_000_000, "Valid environment steps for each run.", low=1)
    seed: int = static(0, "The first seed.", low=0, below=2**31)
    seeds: int = static(1, "How many seeds to train, in one program.", low=1, high=100_000)
    devices: int | None = static(
        None, "Devices to use; none takes one, or as many of a CPU's cores as are faster.", low=1
    )
    auto_devices: bool = static(
        False, "Use fewer devices where they are missing or do not divide the batch."
    )
    tuning: TuningName | None = static(
        None, "The speed tricks; plain takes no trick, and none what `jaxrl bench --tune` found."
    )
    wave_size: int | None = static(
        None, "The most runs in one program; none takes as many as fit.", low=1
    )
    log_every: int | None = static(None, "Steps between log rows; none gives 100 rows.", low=1)
    checkpoint_every: int | None = static(
        None, "Steps between checkpoints; none saves about twice a minute.", low=1
    )
    eval_every: int | None = static(None, "Steps between evaluations during training.", low=1)
    eval_episodes: int | None = static(
        None, "Episodes in an evaluation; none is 128, or fewer if slow.", low=1, high=1_000_000
    )
    reuse: str | None = static(
        None, "A run folder whose trained agent takes the place of the earlier stages."
    )
    tensorboard: bool = static(True, "Write TensorBoard event files.")
    init_from: str | None = static(
        None, "A run folder whose weights and observation statistics this run starts from."
    )
    track: Literal["wandb", "mlflow"] | None = static(
        None, "Send the metrics there as well. A config file cannot turn this on."
    )
    eval_max_length: int = static(
        MAX_LENGTH, "Cut an evaluation's episodes after this many steps.", low=1, below=2**31
    )
    count_idle_steps: bool = static(
        False, "Count resets and padding toward steps, which fixes the number of updates."
    )
    zip_sweep: bool = static(
        False, "Take the swept settings' values side by side, in place of every combination."
    )
    teacher: str | None = static(None, "For dagger: a run folder, or my_module:function.")
    dataset: str | None = static(None, "For bc: a .npz file of observations and actions.")


RARE = ("zip_sweep", "teacher", "dataset")  # a config lists these only where they are set
# Users' agents may have had settings of these names before runs did. Add every new one.
LATER = (
    *("auto_devices", "tuning", "init_from", "track", "eval_max_length"),
    *("image_layout", "worker_processes", "count_idle_steps"),
    *RARE,
)


def flat_names(agent: type, group: type = RunSettings) -> dict[str, str]:
    """The name of each of a group's settings among all. One that the agent has gets `run_`."""
    taken = settings_of(agent).keys() & set(LATER)
    return {name: f"run_{name}" if name in taken else name for name in settings_of(group)}
