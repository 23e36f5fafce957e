"""Architecture search as a task: choose modules one by one, then STOP to receive the accuracy."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.custom_batching import sequential_vmap
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from jaxrl.errors import BadInput
from jaxrl.learning.fit import Model, fit
from jaxrl.settings import inherited, opaque, static, traced
from jaxrl.spaces import Box, Discrete
from jaxrl.tuning.fitting import permutations
from jaxrl.types import Env, Metrics, Persistent, PyTree, Spec, TimeStep

__all__ = ["Examples", "FrozenLibrary", "TrainableLibrary"]

Layer = Callable[[Array], Array]  # [batch, ...] -> [batch, ...]; a function or a flax module
Data = Callable[[Array, int], tuple[Array, Array]]  # key, count -> inputs, labels
_NOT_DATA = "must be Examples(inputs, labels), or a function (key, count) -> inputs, labels."


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """A data set in memory. A draw repeats no example until it has used them all."""

    inputs: Any  # [examples, ...]
    labels: Any  # [examples, ...]

    def __post_init__(self) -> None:
        if len(self.inputs) != len(self.labels) or not len(self.labels):
            raise BadInput(
                f"There are {len(self.inputs)} inputs and {len(self.labels)} labels. "
                "Give one label for each input, and at least one."
            )

    def __call__(self, key: Array, count: int) -> tuple[Array, Array]:
        size = len(self.labels)
        rows = permutations(key, -(-count // size), size).ravel()[:count]
        return jnp.asarray(self.inputs)[rows], jnp.asarray(self.labels)[rows]


class Draft(NamedTuple):
    """An episode in progress."""

    composition: Array  # [max_length]; padded with STOP
    choices: Array  # how many have been made
    library: Persistent  # the parameters and their optimiser's state, if there are any


def _unchanged(x: Array) -> Array:
    return x


class ModuleLibrary(Env):
    """The base of module libraries. Action i appends module i, and the last action is STOP."""

    modules: tuple[Layer, ...] = opaque()  # each keeps the shape and type of its input
    validation: Data = opaque()  # the data that the reward is measured on
    stem: Layer = opaque(_unchanged)
    head: Layer = opaque(_unchanged)
    max_length: int = static(
        8, "The maximum number of choices in an episode, including STOP.", low=1, high=256
    )
    validation_size: int = static(
        256, "The number of examples that the reward is measured on.", low=1, high=1_000_000
    )

    @property
    def stop(self) -> int:
        return len(self.modules)

    @property
    def spec(self) -> Spec:
        if not self.modules:
            raise BadInput("The library is empty. Give it at least one module.")
        if not callable(self.validation):
            raise BadInput(f"validation {_NOT_DATA}")
        actions = self.stop + 1
        return Spec(
            Box((actions,), low=0, high=1),
            Discrete(actions),
            horizon=self.max_length,
            constants={"modules": self.stop},
        )

    def initial_library(self, key: Array) -> PyTree:
        raise NotImplementedError

    def pay(
        self, library: PyTree, composition: Array, stops: Array, key: Array
    ) -> tuple[PyTree, Array]:
        """Returns the library and the reward after a choice.

        Unless `stops` is true, the library is unchanged and the reward is 0.
        """
        raise NotImplementedError

    def reset(self, key: Array, progress: ArrayLike) -> tuple[Draft, TimeStep]:
        composition = jnp.full(self.max_length, self.stop, jnp.int32)
        state = Draft(composition, jnp.int32(0), Persistent(self.initial_library(key)))
        obs = jnp.zeros(self.stop + 1, jnp.float32)
        return state, TimeStep.start(obs, stats={"stopped": jnp.array(False)})

    def step(
        self, state: Draft, action: Array, key: Array, progress: ArrayLike
    ) -> tuple[Draft, TimeStep]:
        composition, choices = state.composition.at[state.choices].set(action), state.choices + 1
        # The loop also runs padding steps and discards their results, so they must not train.
        stops = (action == self.stop) & ~self._stopped(state) & (choices <= self.max_length)
        # In every episode that receives a reward, the last position holds STOP.
        library, reward = self.pay(state.library.value, composition[:-1], stops, key)
        obs = jax.nn.one_hot(action, self.stop + 1, dtype=jnp.float32)
        over = stops | (choices >= self.max_length)
        timestep = TimeStep.after(obs, reward, over, stats={"stopped": stops})
        return Draft(composition, choices, Persistent(library)), timestep

    def describe(self, state: Draft) -> str:
        chosen = ", ".join(str(index) for index in state.composition if index != self.stop)
        return f"composition ({chosen})" + ("" if self._stopped(state) else " without STOP")

    def _stopped(self, state: Draft) -> Array:
        return (state.composition != self.stop).sum() < state.choices


class FrozenLibrary(ModuleLibrary):
    """A library of plain functions, which are not trained.

    The reward for STOP is the fraction of outputs that equal their labels, on fixed inputs.
    """

    def initial_library(self, key: Array) -> PyTree:
        if any(isinstance(layer, nn.Module) for layer in (self.stem, *self.modules, self.head)):
            raise BadInput("A frozen library takes plain functions. Use TrainableLibrary for flax.")
        return ()

    def pay(
        self, library: PyTree, composition: Array, stops: Array, key: Array
    ) -> tuple[PyTree, Array]:
        inputs, labels = self.validation(jax.random.key(0), self.validation_size)
        outputs = _compose([self.stem, *self.modules, self.head], composition, inputs)
        return library, jnp.where(stops, _accuracy(outputs, labels), 0)


class TrainableLibrary(ModuleLibrary):
    """A library of trainable modules, whose parameters persist across episodes.

    STOP trains the composed classifier, and then gives its accuracy as the reward. The head outputs
    logits [batch, ..., classes], and labels are integers [batch, ...]. Each entry of `modules` has
    its own parameters, so a module that is listed twice is two independent copies.
    """

    training: Data | None = opaque(None)
    validation_size: int = inherited(ModuleLibrary, "validation_size", 640)
    train_steps: int = static(21, "The number of SGD steps after each STOP.", low=1, high=100_000)
    batch_size: int = static(64, "The number of examples in each SGD step.", low=1, high=100_000)
    learning_rate: float = traced(0.1, "The learning rate of the modules.", low=0)
    momentum: float = traced(0.5, "The momentum of the modules' SGD.", low=0, below=1)
    max_grad_norm: float = traced(1.0, "Clip the modules' gradient to this global norm.", above=0)

    def initial_library(self, key: Array) -> Model:
        if self.training is None or (
            isinstance(self.training, Examples) and self.training is self.validation
        ):
            raise BadInput("A trainable library needs `training` data apart from `validation`.")
        if not callable(self.training):
            raise BadInput(f"training {_NOT_DATA}")
        stem, *others = self._layers()
        stem_key, *keys = jax.random.split(key, 1 + len(others))
        features, first = stem.init_with_output(stem_key, self.training(key, 1)[0])
        rest = [layer.init(key, features) for layer, key in zip(others, keys, strict=True)]
        if extra := {name for variables in (first, *rest) for name in variables} - {"params"}:
            raise BadInput(f"Modules may hold only params, not {sorted(extra)}. Use other layers.")
        logits = jax.eval_shape(others[-1].apply, rest[-1], features)
        for data in (self.training, self.validation):
            _check_labels(data, key, logits.shape)
        return Model.create([first, *rest], self._optimizer())

    def logits(self, params: PyTree, composition: Array, inputs: Array) -> Array:
        """The composed network's outputs. Any STOP in `composition` is skipped.

        `params` lists the variables of the stem, of each module, and of the head.
        """
        pairs = zip(self._layers(), params, strict=True)
        return _compose([partial(layer.apply, own) for layer, own in pairs], composition, inputs)

    def train_and_score(self, model: Model, composition: Array, key: Array) -> tuple[Model, Array]:
        """Trains stem, chosen modules and head, and returns their accuracy on held-out data."""

        def loss(params: PyTree, batch: tuple[Array, Array]) -> tuple[Array, Metrics]:
            logits = self.logits(params, composition, batch[0])
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean(), {}

        assert self.training is not None
        data_key, order_key, validation_key = jax.random.split(key, 3)
        batch = self.training(data_key, self.train_steps * self.batch_size)
        optimizer, steps = self._optimizer(), self.train_steps
        trained, _ = fit(
            loss, model, optimizer, batch, key=order_key, minibatches=steps, axis_name=None
        )
        model = jax.tree.map(jnp.where, self._in_use(model, composition), trained, model)
        inputs, labels = self.validation(validation_key, self.validation_size)
        logits = self.logits(model.params, composition, inputs)
        # A diverged library would otherwise pass for a bad composition, and never be reported.
        accuracy = _accuracy(logits.argmax(-1), labels)
        return model, jnp.where(jnp.isfinite(logits).all(), accuracy, jnp.nan)

    def pay(
        self, library: Model, composition: Array, stops: Array, key: Array
    ) -> tuple[Model, Array]:
        return _train_if_stopping(self, library, composition, stops, key)

    def _layers(self) -> list[nn.Module]:
        return [nn.Sequential([layer]) for layer in (self.stem, *self.modules, self.head)]

    def _optimizer(self) -> optax.GradientTransformation:
        clip = optax.clip_by_global_norm(self.max_grad_norm)
        return optax.flatten(optax.chain(clip, optax.sgd(self.learning_rate, self.momentum)))

    def _in_use(self, model: Model, composition: Array) -> Model:
        """Marks the parameters in use, so that the others do not drift on their old momentum."""
        layers = [True, *((composition == index).any() for index in range(self.stop)), True]
        used = jax.tree.broadcast(layers, model.params)
        flat = ravel_pytree(jax.tree.map(jnp.full_like, model.params, used))[0] > 0
        return Model(used, jax.tree.map(lambda _: flat, model.optimizer_state))


@sequential_vmap
def _train_if_stopping(
    env: TrainableLibrary, model: Model, composition: Array, stops: Array, key: Array
) -> tuple[Model, Array]:
    """Trains one environment at a time. A plain vmap would train every module on every step."""
    return jax.lax.cond(
        stops,
        lambda: env.train_and_score(model, composition, key),
        lambda: (model, jnp.float32(0)),
    )


def _compose(layers: list[Any], composition: Array, inputs: Array) -> Array:
    """Applies the stem, the chosen modules and the head, given as [stem, *modules, head].

    STOP acts as the identity.
    """
    stem, *modules, head = layers
    x = stem(inputs)
    for index, module in enumerate(modules):
        y = jax.eval_shape(module, x)
        if (y.shape, y.dtype) != (x.shape, x.dtype):
            raise BadInput(
                f"Module {index} turns {x.dtype}{list(x.shape[1:])} into "
                f"{y.dtype}{list(y.shape[1:])}. A module must keep its input's shape and type."
            )

    # Without recomputation, a gradient would store every module's intermediates at every place.
    branches = [*map(jax.checkpoint, modules), _unchanged]

    def apply(x: Array, index: Array) -> tuple[Array, None]:
        return jax.lax.switch(index, branches, x), None

    return head(jax.lax.scan(apply, x, composition)[0])


def _check_labels(data: Data, key: Array, logits: tuple[int, ...]) -> None:
    """Checks the labels against `logits`, the shape of the head's output for one example."""
    labels = jax.eval_shape(lambda: data(key, 1))[1]
    if labels.shape != logits[:-1] or not jnp.issubdtype(labels.dtype, jnp.integer):
        raise BadInput(
            f"The head gives logits {list(logits[1:])} for each example, but the labels have the "
            f"type {labels.dtype}{list(labels.shape[1:])}. Give each class as one integer."
        )
    if isinstance(data, Examples):
        low, high = np.asarray(data.labels).min(), np.asarray(data.labels).max()
        if low < 0 or high >= logits[-1]:
            raise BadInput(
                f"The labels run from {low} to {high}, but the head has {logits[-1]} classes. "
                "Number them from 0, or widen the head."
            )


def _accuracy(outputs: Array, labels: Array) -> Array:
    if outputs.shape != np.shape(labels):
        raise BadInput(
            f"The network's answers have shape {outputs.shape}, but the labels have "
            f"{np.shape(labels)}. Change the head or the labels."
        )
    return (outputs == labels).mean(dtype=jnp.float32)
