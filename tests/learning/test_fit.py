import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxrl.errors import BadInput
from jaxrl.learning.fit import Model, device_share, fit
from jaxrl.learning.learner import Learner
from jaxrl.learning.statistics import RunningMoments, explained_variance
from jaxrl.losses.masking import masked_mean
from jaxrl.settings import traced
from jaxrl.tuning.fitting import permutations

KEY = jax.random.key(0)
SGD = optax.sgd(1.0)


def descend(gradient, optimizer, **options):
    """The weights, from zero, after fitting a loss with a constant gradient."""

    def loss(params, _):
        return optax.tree.vdot(params, gradient), {"moved": -optax.tree.sum(params)}

    model = Model.create(jax.tree.map(jnp.zeros_like, gradient), optimizer)
    model, metrics = fit(loss, model, optimizer, jnp.zeros(4), axis_name=None, key=KEY, **options)
    return model.params, metrics


@pytest.mark.parametrize("size", [1, 2, 3, 7, 64, 100, 127, 1031, 4096])
def test_a_shuffle_is_a_permutation(size):
    shuffled = jax.jit(permutations, static_argnums=(1, 2))(KEY, 5, size)
    np.testing.assert_array_equal(np.sort(shuffled), np.tile(np.arange(size), (5, 1)))


@pytest.mark.parametrize(("steps", "envs"), [(128, 4), (25, 20), (13, 41)])
def test_a_shuffle_mixes_time_and_environments(steps, envs):
    size = steps * envs
    shuffled = np.asarray(jax.jit(permutations, static_argnums=(1, 2))(KEY, 2000, size))
    chosen = np.zeros((2000, size))
    np.put_along_axis(chosen, shuffled[:, : size // 4], 1, axis=1)
    np.testing.assert_allclose(chosen.mean(0), 0.25, atol=0.05)
    together = np.corrcoef(chosen.T) - np.eye(size)
    assert np.abs(together).max() < 0.2
    for neighbour in (1, envs):
        assert abs(np.diagonal(together, neighbour).mean()) < 0.02


def test_each_epoch_visits_each_row_once():
    def loss(params, rows):
        return -params[rows].sum(), {}

    model = Model.create(jnp.zeros(6), SGD)
    model, _ = fit(
        loss, model, SGD, jnp.arange(6), axis_name=None, key=KEY, epochs=2, minibatches=3
    )
    assert model.params.tolist() == [2] * 6


def test_the_limit_is_on_the_norm_of_each_group():
    optimizer = Learner(optimizer="sgd", learning_rate=1, max_grad_norm=1).make_optimizer()
    gradient = {"a": jnp.array(3.0), "b": jnp.array(4.0)}
    assert descend(gradient, optimizer)[0] == pytest.approx({"a": -0.6, "b": -0.8})
    apart = optax.partition({"a": optimizer, "b": SGD}, {"a": "a", "b": "b"})
    assert descend(gradient, apart)[0] == pytest.approx({"a": -1, "b": -4})


def test_the_schedule_counts_updates_not_minibatches():
    agent = Learner(optimizer="sgd", learning_rate=1, max_grad_norm=None, anneal_learning_rate=True)
    optimizers = [agent.make_optimizer(update / 4) for update in range(4)]
    moves = [descend(jnp.ones(()), each, epochs=2, minibatches=2)[0] for each in optimizers]
    assert [-move / 4 for move in moves] == [1, 0.75, 0.5, 0.25]


def test_stopping_skips_that_step_and_all_later_ones():
    weights, metrics = descend(jnp.ones(()), SGD, epochs=9, stop=lambda m: m["moved"] == 2)
    assert (weights, metrics["moved"]) == (-2, 1)


@pytest.mark.parametrize("name", ["adam", "rmsprop"])
def test_optimisers_follow_their_formulas(name):
    agent = Learner(optimizer=name, learning_rate=1, beta1=0.5, beta2=0.75, epsilon=0.1)
    optimizer = agent.replace(max_grad_norm=None).make_optimizer()
    _, state = optimizer.update(jnp.array(2.0), optimizer.init(jnp.zeros(())))
    mean, square = 0.25 * 2 + 0.5 * 4, 0.75 * 0.25 * 4 + 0.25 * 16
    adam = mean / 0.75 / (np.sqrt(square / (1 - 0.75**2)) + 0.1)
    expected = adam if name == "adam" else 4 / (np.sqrt(square) + 0.1)
    assert -optimizer.update(jnp.array(4.0), state)[0] == pytest.approx(expected)


@pytest.mark.parametrize("mapping", ["pmap", "shard_map"])
def test_raw_gradients_and_statistics_agree_on_four_devices(mapping):
    x = np.arange(12.0, dtype=np.float32) ** 2
    mask = np.array([1, 1, 1, 0, 0, 0, 1, 0, 0, 1, 1, 0], bool)

    def step(x, mask):
        def loss(weight, _):
            return device_share(mask, "i") * masked_mean(weight * x, mask), {}

        model, _ = fit(loss, Model.create(jnp.zeros(()), SGD), SGD, None, axis_name="i")
        moments = RunningMoments.create().update(x, mask, "i")
        return jnp.stack([-model.params, *moments])

    if mapping == "pmap":
        found = jax.pmap(step, "i")(x.reshape(4, 3), mask.reshape(4, 3))
    else:
        mesh, split = jax.sharding.Mesh(jax.devices(), "i"), jax.P("i")
        mapped = jax.shard_map(step, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
        found = jax.jit(mapped)(x, mask).reshape(4, 4)
    np.testing.assert_allclose(
        found, [[x[mask].mean(), x[mask].mean(), x[mask].var(), 6]] * 4, 1e-5
    )


def test_running_moments_equal_those_of_all_valid_rows():
    rng = np.random.default_rng(0)
    rows, masks = rng.normal(50, 3, (4, 5, 6, 2)), rng.random((4, 5, 6)) < 0.5
    masks[0] = False
    moments = RunningMoments.create((2,))
    for x, mask in zip(rows, masks, strict=True):
        moments = moments.update(jnp.asarray(x), jnp.asarray(mask), None)
    np.testing.assert_allclose(moments.mean, rows[masks].mean(0), 1e-5)
    np.testing.assert_allclose(moments.variance, rows[masks].var(0), 1e-4)


def test_explained_variance_is_nan_for_constant_targets():
    targets, mask = jnp.array([0.0, 2.0, 99.0]), jnp.array([True, True, False])
    assert explained_variance(targets / 2, targets, mask, None) == 0.75
    assert np.isnan(explained_variance(targets, jnp.ones(3), mask, None))


def test_a_step_that_is_not_finite_shows_in_the_metrics():
    assert np.isnan(descend(jnp.array(1e18), optax.sgd(1e38))[1]["grad_norm"])


@pytest.mark.parametrize("name", ["adam", "rmsprop"])
def test_a_step_is_differentiable_where_a_gradient_is_zero(name):
    def moved(scale):
        return descend(scale * jnp.array([0.0, 1.0]), Learner(optimizer=name).make_optimizer())[
            0
        ].sum()

    assert np.isfinite(jax.grad(moved)(0.1))


PARAMS = {
    "a": {"kernel": jnp.arange(12.0).reshape(3, 4) / 9, "bias": jnp.ones(4)},
    "b": jnp.ones(2),
}


def curved(params, _):
    return sum(jnp.sin(x * x).sum() for x in jax.tree.leaves(params)), {}


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.contrib.muon(0.1),
        optax.adamw(0.1, weight_decay=1, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)),
        optax.partition(
            {"go": optax.adam(0.1), "stay": optax.set_to_zero()}, {"a": "go", "b": "stay"}
        ),
        optax.chain(Learner().make_optimizer(), optax.scale_by_trust_ratio()),
        Learner().make_optimizer(),
    ],
)
def test_any_optimiser_equals_a_plain_optax_loop(optimizer):
    params, state = PARAMS, optimizer.init(PARAMS)
    for _ in range(3):
        updates, state = optimizer.update(
            jax.grad(curved, has_aux=True)(params, 0)[0], state, params
        )
        params = optax.apply_updates(params, updates)
    model, _ = fit(curved, Model.create(PARAMS, optimizer), optimizer, 0, axis_name=None, epochs=3)
    chex.assert_trees_all_close(model.params, params, atol=1e-5)


def test_an_optimiser_goes_on_from_the_state_of_one_like_it():
    ours = Learner().make_optimizer()
    theirs = optax.GradientTransformation(*ours)
    results = [
        fit(curved, Model.create(PARAMS, first), then, 0, axis_name=None, epochs=3)[0]
        for first, then in ((ours, ours), (ours, theirs), (theirs, ours), (theirs, theirs))
    ]
    chex.assert_trees_all_close(*results, atol=1e-6)


@pytest.mark.parametrize("shares", [False, True])
def test_valid_rows_weigh_alike_on_any_device_even_if_the_loss_takes_its_share(shares):
    rows = 24
    x = np.random.default_rng(0).random((4, rows), np.float32) + np.arange(4)[:, None]
    mask = x % 1 < np.array([[0], [0.1], [0.5], [1]])

    def step(x, mask):
        def loss(weight, batch):
            share = device_share(batch[1], "i") if shares else 1
            return share * masked_mean(weight * batch[0], batch[1]), {}

        # Only the first minibatch is stepped on, and it is the same rows on every device.
        options = {"minibatches": 2, "stop": lambda m: m["loss"] != 0, "valid": lambda b: b[1]}
        start = Model.create(jnp.zeros(()), SGD)
        return -fit(loss, start, SGD, (x, mask), axis_name="i", key=KEY, **options)[0].params

    first = np.asarray(permutations(KEY, 1, rows))[0, : rows // 2]
    expected = x[:, first][mask[:, first]].mean()
    np.testing.assert_allclose(jax.pmap(step, "i")(x, mask), [expected] * 4, rtol=1e-5)


def test_narrow_weights_keep_their_type_over_devices():
    def step(x):
        model = Model.create(jnp.zeros((), jnp.bfloat16), optax.adam(1.0))
        options = {"axis_name": "i", "epochs": 2}
        return fit(lambda w, x: (w * x, {}), model, optax.adam(1.0), x, **options)[0].params

    weights = jax.pmap(step, "i")(jnp.ones(4))
    assert weights.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32(weights), -2, rtol=0.05)


def plain_loop(optimizer, loss=curved, steps=3):
    def value_fn(params):
        return loss(params, 0)[0]

    @jax.jit
    def step(params, state):
        value, grad = jax.value_and_grad(value_fn)(params)
        extra = {"value": value, "grad": grad, "value_fn": value_fn}
        updates, state = optimizer.update(grad, state, params, **extra)
        return optax.apply_updates(params, updates), state

    params, state = PARAMS, optimizer.init(PARAMS)
    for _ in range(steps):
        params, state = step(params, state)
    return params


@pytest.mark.parametrize(
    ("settings", "theirs"),
    [
        ({"optimizer": "adamw"}, optax.adamw(0.1, eps=1e-5, weight_decay=0.01)),
        ({"weight_decay": 2.0}, optax.adamw(0.1, eps=1e-5, weight_decay=2.0)),
        ({"optimizer": "radam"}, optax.radam(0.1, eps=1e-5)),
        (
            {"optimizer": "muon", "weight_decay": 0.5},
            optax.contrib.muon(0.1, eps=1e-5, weight_decay=0.5, adam_weight_decay=0.5),
        ),
    ],
)
def test_named_optimisers_are_those_of_optax(settings, theirs):
    ours = Learner(learning_rate=0.1, max_grad_norm=None, **settings).make_optimizer()
    model, _ = fit(curved, Model.create(PARAMS, ours), ours, 0, axis_name=None, epochs=7)
    chex.assert_trees_all_close(model.params, plain_loop(theirs, steps=7), atol=1e-4)


def test_an_update_rule_gets_the_annealed_rate_and_the_clipped_gradient():
    class Doubling(Learner):
        def update_rule(self, learning_rate):
            return optax.sgd(2 * learning_rate)

    optimizer = Doubling(1.0, max_grad_norm=1, anneal_learning_rate=True).make_optimizer(0.75)
    np.testing.assert_allclose(descend(jnp.array([3.0, 4.0]), optimizer)[0], [-0.3, -0.4])


def test_a_setting_that_is_declared_again_with_other_help_still_counts():
    class Mine(Learner):
        weight_decay: float = traced(0.5, "My own words.", low=0)

    optimizer = Mine(optimizer="sgd", learning_rate=1.0).make_optimizer()
    weight = jnp.array(4.0)
    assert optimizer.update(0 * weight, optimizer.init(weight), weight)[0] == -2


def test_an_optimiser_that_searches_takes_the_same_steps_on_every_device():
    def loss(params, scale):
        return scale * curved(params, 0)[0], {}

    def step(scale):
        model = Model.create(PARAMS, searching)
        return fit(loss, model, searching, scale, axis_name="i", epochs=3)[0].params

    searching = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(8))
    found = jax.vmap(step, axis_name="i")(jnp.array([-1.0, 3.0]))
    for device in range(2):
        chex.assert_trees_all_close(
            jax.tree.map(lambda x, i=device: x[i], found), plain_loop(searching), atol=1e-4
        )


def test_a_metric_that_is_no_mean_is_named():
    with pytest.raises(BadInput, match=r"ratio has shape \(4,\)"):
        fit(
            lambda w, x: (w, {"ratio": x}), Model.create(0.0, SGD), SGD, jnp.ones(4), axis_name=None
        )
