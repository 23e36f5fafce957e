import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.agents import Curious, Unreal
from jaxrl.agents.unreal.agent import Batch
from jaxrl.agents.unreal.language import Language
from jaxrl.agents.unreal.networks import TransposedConv
from jaxrl.errors import BadInput
from jaxrl.runs.config.layers import resolve
from jaxrl.spaces import Box, Discrete, MultiDiscrete
from jaxrl.testing import Contract
from jaxrl.training.stacking import select
from jaxrl.types import Spec, TimeStep, Trajectory

ALL = ("autoencoder", "language", "reward", "value", "pixels")
KEY = jax.random.PRNGKey(0)
IMAGE, WORDS = Box((7, 9, 3), np.uint8), MultiDiscrete((9,) * 4)


SPEC = jaxrl.make_env("WordRoom", size=16).spec
AGENT = Unreal(
    num_envs=4,
    rollout_length=5,
    tasks=ALL,
    replay_size=12,
    replay_length=2,
    word_size=3,
    language_size=3,
    mixing_size=3,
    core_sizes=(3,),
    head_size=8,
)


class TestContract(Contract):
    """Two tasks cover both kinds of replayed window, and compile in half the time of five."""

    ignores_units = True
    agent = AGENT.replace(
        optimizer="sgd",
        learning_rate=0.05,
        max_grad_norm=0.1,
        tasks=("reward", "value"),
        vision="dense",
        gate_vision=False,
        mixing_size=None,
        head_size=3,
    )
    env = jaxrl.make_env("WordRoom", size=16, time_limit=3)
    learner = agent.replace(
        optimizer="adam", learning_rate=0.02, mixing_size=8, core_sizes=(8,), head_size=8
    )
    learning_steps = 12_000
    tested_elsewhere = (
        *("optimizer", "anneal_learning_rate"),  # the Learner's
        *("num_envs", "rollout_length", "replay_size", "tasks", "vision", "gate_vision"),
        *("word_size", "language_size", "mixing_size", "core_sizes", "head_size", "reader"),
        *("autoencoder_weight", "language_weight", "pixels_weight", "pixels_gamma"),
        "predict_bonus",
    )

    def replayed_memory(self, state, window):
        chex.assert_trees_all_equal(select(window.extras, 0), window.start_memory)
        unroll = jax.jit(self.agent.network(state.spec).apply)
        params = {"params": state.shared["model"].params}
        return unroll(params, window.start_memory, window.before).memory


@functools.cache
def weights():
    """Random weights, with biases that keep the few ReLUs of this tiny network alive."""
    random = np.random.default_rng(0)

    def drawn(x):
        normal = random.normal(size=x.shape) / np.sqrt(np.prod(x.shape[:-1]))
        return np.float32(normal if x.ndim > 1 else np.full(x.shape, 0.5))

    return jax.tree.map(drawn, jax.eval_shape(lambda: AGENT.init(SPEC, KEY)).shared["model"].params)


def rows(seed=0, reward=(0, 0, 0, 0)):
    """Three transitions of one episode."""
    random = np.random.default_rng(seed)
    obs = {
        "image": random.integers(0, 256, (4, 1, 16, 16, 3), np.uint8),
        "mission": np.tile(np.int32([2, 7]), (4, 1, 1)),
    }
    no = np.zeros((4, 1), bool)
    steps = TimeStep(obs, no, no, np.float32(reward)[:, None], no)
    memories = (tuple(random.normal(size=(2, 3, 1, 3)).astype(np.float32)),)
    return Trajectory(steps, np.int32([[0], [4], [2]]), memories, select(memories, 0), None, no, {})


def changed(window, **steps):
    return window.replace(steps=window.steps.replace(**steps))


@jax.jit
def _probe(agent, params, window):
    network = AGENT.network(SPEC).bind({"params": params})
    unrolled = network(window.start_memory, window.steps)
    codes = select(unrolled.codes, slice(3))
    loss, terms = agent.loss(SPEC, None, params, Batch(window, window, window))
    return terms | {
        "loss": loss,
        "values": unrolled.values[:, 0],
        "logits": unrolled.policy.logits[:, 0],
        "vision": unrolled.codes.vision,
        "frames": network.predict_frame(codes, window.action),
        "words": network.predict_word(codes),
        "reward_logits": network.predict_reward(codes)[0],
    }


def probe(window, params=None, agent=AGENT):
    """Every loss and prediction, with this window as the fresh one and as both replayed ones."""
    return jax.device_get(_probe(agent, params or weights(), window))


def test_the_loss_is_the_weighted_sum_of_its_terms():
    agent = AGENT.replace(
        value_weight=2.0,
        entropy_weight=3.0,
        autoencoder_weight=4.0,
        language_weight=5.0,
        reward_weight=6.0,
        value_replay_weight=7.0,
        pixels_weight=8.0,
        pixels_gamma=0.5,
    )
    found = probe(rows(), agent=agent)
    expected = found["policy_loss"] + 2 * found["value_loss"] - 3 * found["entropy"]
    expected += sum(weight * found[f"{task}_task_loss"] for weight, task in enumerate(ALL, 4))
    assert found["loss"] == pytest.approx(expected, 1e-5)
    assert found["pixels_task_loss"] != probe(rows())["pixels_task_loss"]


def test_no_term_reads_past_an_episodes_end():
    window = changed(rows(), last=np.arange(4)[:, None] >= 1)
    image = np.concatenate([window.steps.obs["image"][:2], rows(1).steps.obs["image"][2:]])
    other = changed(
        window.replace(action=np.int32([[0], [1], [1]])),
        obs=window.steps.obs | {"image": image},
        reward=np.float32([[0], [0], [5], [5]]),
    )
    assert probe(window)["loss"] == probe(other)["loss"]


def test_the_policy_learns_from_every_transition():
    window = rows(reward=(0, 1, 1, 1))
    others = [np.where(np.arange(3)[:, None] == t, 5, window.action) for t in range(3)]
    losses = [probe(window.replace(action=a))["policy_loss"] for a in (window.action, *others)]
    assert len(set(map(float, losses))) == 4


def test_value_replay_reruns_the_network_on_n_step_returns_that_stop_with_the_episode():
    window, gamma = rows(reward=(9, 1, 2, 3)), AGENT.gamma
    found = probe(window)
    values, returns = found["values"], [found["values"][3]]
    for reward in (3, 2, 1):
        returns.insert(0, reward + gamma * returns[0])
    expected = np.mean((values - returns)[:3] ** 2)
    np.testing.assert_allclose([found["value_task_loss"], found["value_loss"]], expected, 1e-5)
    end = np.arange(4)[:, None] >= 2
    ended = probe(changed(window, last=end, terminated=end))["value_task_loss"]
    assert ended == pytest.approx(np.mean((values[:2] - [1 + 2 * gamma, 2]) ** 2), 1e-5)


def test_the_bootstrap_carries_no_gradient():
    gradient = jax.jit(jax.grad(AGENT.value_error))(np.ones(4)[:, None], rows(reward=(0, 1, 1, 1)))
    assert np.all(gradient[:3] < 0) and gradient[3] == 0


def test_a_replayed_window_starts_from_the_memory_that_was_stored():
    other = rows().replace(extras=rows(1).extras)
    assert probe(other)["value_task_loss"] != probe(rows())["value_task_loss"]


def test_the_core_is_cleared_at_an_episodes_start():
    window = changed(rows(), first=np.arange(4)[:, None] == 2)
    values = [probe(window.replace(start_memory=rows(s).start_memory))["values"] for s in (0, 1)]
    assert (values[0] == values[1]).tolist() == [False, False, True, True]


def test_the_autoencoder_predicts_the_next_scaled_frame_from_the_action_taken():
    window, params = rows(), weights()
    found = probe(window)
    expected = np.mean((found["frames"] - window.steps.obs["image"][1:] / 255) ** 2)
    assert found["autoencoder_task_loss"] == pytest.approx(expected, 1e-5)

    def moved(other):
        return (other["frames"] != found["frames"]).any((1, 2, 3, 4)).tolist()

    assert moved(probe(window.replace(action=np.int32([[0], [5], [2]])))) == [False, True, False]
    logits = {name: x + (np.arange(6) == 2) for name, x in params["policy"]["logits"].items()}
    logits = jax.tree.map(np.float32, logits)
    assert moved(probe(window, params | {"policy": {"logits": logits}})) == [False, False, True]


@pytest.mark.parametrize(
    ("reward", "kind"), [((1, 1, 1, 0), 0), ((0, 0, 0, 1), 1), ((0, 0, 1, -0.2), 2)]
)
def test_reward_prediction_classifies_the_reward_for_the_action_on_the_third_frame(reward, kind):
    found = probe(rows(reward=reward))
    logits = found["reward_logits"]
    expected = np.log(np.exp(logits).sum()) - logits[kind]
    assert found["reward_task_loss"] == pytest.approx(expected, 1e-5)


def test_reward_prediction_does_not_take_curiositys_bonus_for_a_reward():
    """No step of this task pays, so what is predicted must not depend on the bonus."""
    env = jaxrl.make_env("SparseGrid", size=4, max_steps=5)
    agent = Curious(AGENT.replace(tasks=("reward",)), encoder_sizes=(2,), hidden_size=2)

    def first_update(**settings):
        metrics = jaxrl.train(agent.replace(**settings), env, KEY, 20)[1]
        return [metrics[name].item() for name in ("rewarding_samples", "reward_task_loss")]

    assert first_update(bonus_weight=1.0) == first_update(bonus_weight=0.0)
    assert first_update(bonus_weight=1.0, predict_bonus=True)[0] == 1


def test_the_instruction_reaches_the_policy_but_not_the_word_prediction():
    window = rows()
    obs = window.steps.obs | {"mission": window.steps.obs["mission"] + 1}
    found, other = probe(window), probe(changed(window, obs=obs))
    assert (found["logits"] != other["logits"]).any(-1).all()
    assert (found["words"] == other["words"]).all()
    assert found["language_task_loss"] != other["language_task_loss"]


def test_vision_is_not_linear():
    window = rows()
    image = window.steps.obs["image"] // 2 * 2
    image[2] = image[0] // 2 + image[1] // 2
    vision = probe(changed(window, obs=window.steps.obs | {"image": image}))["vision"]
    assert np.abs(vision[2] - (vision[0] + vision[1]) / 2).max() > 0.01


def test_padding_does_not_change_the_instructions_code():
    @jax.jit
    def codes(params, missions):
        encode = functools.partial(Language(12, 3, 3, jnp.float32).apply, {"params": params})
        return encode(missions), encode(missions[0, :2])

    missions = np.int32([[2, 7, 0, 0], [7, 2, 0, 0], [0, 0, 0, 0]])
    padded, short = jax.device_get(codes(weights()["language"], missions))
    np.testing.assert_allclose(padded[0], short, 1e-5)
    assert (padded[0] != padded[1]).all() and not padded[2].any()


@pytest.mark.parametrize("mapped", [False, True])
def test_skipping_padding_and_repeats_changes_no_code_and_no_gradient(mapped):
    sayings = np.int32([[0] * 7, [2, 7, 0, 0, 0, 0, 0], [3, 0, 0, 5, 0, 0, 0], [1, 2, 3] * 2 + [4]])
    missions = sayings[np.array([[1, 1, 1, 1, 1, 1], [1, 2, 2, 0, 1, 2], [0, 0, 0, 3, 3, 3]]).T]

    def measure(params):
        read = functools.partial(Language(12, 3, 3, jnp.float32).apply, {"params": params})
        codes = (jax.vmap(read, 1, 1) if mapped else read)(missions)
        return (codes * np.arange(54).reshape(6, 3, 3)).mean(), codes

    gradient = jax.jit(jax.grad(measure, has_aux=True))
    found = gradient(weights()["language"])
    with jaxrl.tuning.plain():
        chex.assert_trees_all_close(found, gradient(weights()["language"]), atol=1e-5)


def test_padding_is_skipped_in_acting_too():
    """Under `vmap` a `cond` on each environment's own length would become a select."""
    read = functools.partial(
        Language(12, 3, 3, jnp.float32).apply, {"params": weights()["language"]}
    )
    assert "cond[" in str(jax.make_jaxpr(jax.vmap(jax.vmap(read)))(np.ones((2, 3, 7), np.int32)))


def test_the_oracle_gets_each_word_one_hot():
    code = Language(4, 3, 3, jnp.float32, "one-hot").apply({}, np.int32([3, 1, 0]))
    assert code.tolist() == [0, 0, 1, 1, 0, 0, 0, 0, 0]


def test_with_no_reader_the_instruction_reaches_only_the_loss_of_word_prediction():
    blind, window = AGENT.replace(reader="none", tasks=("language", "reward")), rows()
    params = weights()
    loss = jax.jit(lambda window: blind.loss(SPEC, None, params, Batch(window, window, window))[1])
    obs = window.steps.obs | {"mission": window.steps.obs["mission"] + 1}
    found, other = loss(window), loss(changed(window, obs=obs))
    assert [name for name in found if found[name] != other[name]] == ["language_task_loss"]
    assert traced_update(blind, SPEC)[0]["language"].keys() == {"embed"}


def test_a_transposed_convolution_paints_its_kernel_at_each_stride():
    random = np.random.default_rng(0)
    x, kernel = random.normal(size=(3, 2, 5)), random.normal(size=(2, 2, 5, 4 * 3))
    params = {"params": {"Conv_0": {"kernel": kernel, "bias": np.zeros(12)}}}
    whole = kernel[::-1, ::-1].reshape(2, 2, 5, 2, 2, 3).transpose(0, 3, 1, 4, 5, 2)
    expected = np.zeros((8, 6, 3))
    for i, j in np.ndindex(3, 2):
        expected[2 * i : 2 * i + 4, 2 * j : 2 * j + 4] += whole.reshape(4, 4, 3, 5) @ x[i, j]
    result = jax.jit(TransposedConv(3, 4, 2).apply)(params, x)
    np.testing.assert_allclose(result, expected, atol=1e-5)


def traced_update(agent, spec):
    """The shapes of the weights, the replay and the metrics after one update."""

    def update():
        state, memory = agent.init(spec, KEY), agent.initial_memory(spec)
        row = TimeStep.start(jaxrl.spaces.zeros(spec.obs)), jnp.int32(0), memory
        steps, *acted = jax.tree.map(
            lambda x: jnp.tile(x, (3, agent.num_envs) + (1,) * x.ndim), row
        )
        window = Trajectory(steps, *select(acted, slice(2)), select(acted[1], 0), None, None, {})
        return agent.learn(state, window, KEY, 0.0, None)

    agent.check(spec)
    state, metrics = jax.eval_shape(update)
    tasks = {name.removesuffix("_task_loss") for name in metrics if name.endswith("_task_loss")}
    return jax.tree.map(lambda x: x.shape, state.shared["model"].params), state.per_env, tasks


def test_the_paper_preset_has_the_full_size_network():
    agent = resolve("unreal", "WordRoom", preset="paper").make_agent({})
    params, replay, tasks = traced_update(agent, SPEC)
    assert tasks == set(ALL) and replay.action.shape == (32, 2000)
    convs = [params[f"convs_{i}"]["kernel"] for i in range(3)]
    assert convs == [(8, 8, 3, 32), (4, 4, 32, 64), (3, 3, 64, 64)]
    assert params["language"]["embed"]["embedding"] == (12, 128)
    cores = [params[f"cores_{i}"]["Dense_0"]["kernel"] for i in range(2)]
    assert cores == [(3264, 4 * 256), (256, 4 * 256)]
    assert params["head"]["kernel"] == (256, 128) and "gate" not in params
    assert params["pixel_head"]["Dense_0"]["kernel"] == (256, 9 * 9 * 32)


def test_without_tasks_there_is_no_head_and_no_replay():
    obs = {"image": IMAGE, "direction": Discrete(4), "mission": WORDS}
    params, replay, tasks = traced_update(AGENT.replace(tasks=()), Spec(obs, Discrete(7)))
    assert replay is None and not tasks and not [name for name in params if "_head" in name]
    assert params["gate"]["kernel"] == (3, 32)
    assert params["mixing"]["kernel"] == (5 * 7 * 32 + 3 + 4, 3)


@pytest.mark.parametrize(
    ("obs", "selected"),
    [(IMAGE, ("language", "pixels")), (Box((4,)), ("language", "autoencoder", "reward"))],
)
def test_without_an_instruction_the_other_tasks_remain(obs, selected):
    params, _, tasks = traced_update(AGENT.replace(tasks=selected), Spec(obs, Discrete(2)))
    assert tasks == set(selected[1:]) and "language" not in params


@pytest.mark.parametrize(
    ("settings", "obs", "action", "message"),
    [
        ({}, IMAGE, Box((2,)), "Discrete actions"),
        ({}, {"image": IMAGE, "mission": Box((96,), np.uint8)}, Discrete(2), "word ids"),
        ({}, {"mission": WORDS}, Discrete(2), "something to see"),
        ({"vision": "patches"}, IMAGE, Discrete(2), "at least 16 x 16"),
        ({"vision": "paper"}, Box((4,)), Discrete(2), "paper vision needs an image"),
        ({}, Box((4,)), Discrete(2), "Take pixels out"),
        ({"replay_length": 12}, IMAGE, Discrete(2), "at least 13"),
        ({"rollout_length": 20}, IMAGE, Discrete(2), "at least 20"),
    ],
)
def test_bad_input_is_refused(settings, obs, action, message):
    with pytest.raises(BadInput, match=message):
        AGENT.replace(**settings).check(Spec(obs, action))
