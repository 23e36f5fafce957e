"""The training loop. It is pure, and depends on no particular agent or environment."""

from jaxrl.training.evaluation import evaluate
from jaxrl.training.loop import FAULTS
from jaxrl.training.trainer import Diverged, init, iterate, train
from jaxrl.tuning.compiler import compiler_options

__all__ = ["FAULTS", "Diverged", "compiler_options", "evaluate", "init", "iterate", "train"]
