import functools
import signal

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.agents import I2A, NormalizeObservations
from jaxrl.agents.i2a.environment_model import Block
from jaxrl.agents.i2a.model_fitting import ModelFitting
from jaxrl.agents.i2a.sprites import MOST_COUNTED, likeliest_cells, placement_accuracy
from jaxrl.envs.tasks.minipacman import EDIBLE_GHOST, FOOD, GHOST, PALETTE, PLAYER
from jaxrl.errors import BadInput
from jaxrl.runs.config import plan
from jaxrl.runs.config.layers import resolve
from jaxrl.runs.execute import group
from jaxrl.testing import Contract
from jaxrl.training import rollout
from jaxrl.training.checks import check
from jaxrl.training.stacking import select
from jaxrl.training.trainer import iterations_for

PLAIN = I2A(
    num_envs=4,
    rollout_length=3,
    optimizer="sgd",
    learning_rate=0.05,
    gae_lambda=0.9,
    hidden_sizes=(6,),
    trunk_channels=3,
    depth=2,
    encoder_size=3,
    distillation_learning_rate=0.01,
    baseline_steps=24,
    model_steps=16,
    model_channels=4,
    model_blocks=1,
    model_wide_kernel=2,
    model_head_size=8,
)
AGENT = PLAIN.replace(
    model_history=0.5,
    model_pools_events=True,
    model_counts_sprites=True,
    late_model_learning_rate=0.01,
    event_scale=2.0,
    from_baseline=True,
)
MAZE = {"rows": 5, "columns": 7, "max_steps": 4}
ENV = jaxrl.make_env("MiniPacman-avoid", **MAZE)
SPEC = ENV.spec
KEY = np.zeros(2, np.uint32)
# The settings of the earlier stages, and where each ends up.
FITTING = ["rollout_length", "learning_rate", "channels", "blocks", "wide_kernel", "head_size"]
FITTING += ["event_weight", "exploration"]


class TestContract(Contract):
    ignores_units = True
    agent = AGENT
    env = ENV
    learner, learning_steps = PLAIN.replace(optimizer="adam", learning_rate=0.01, depth=1), 12_000
    tested_elsewhere = (
        *("baseline_steps", "model_steps"),
        *(f"model_{name}" for name in FITTING),
    )

    def replayed_memory(self, state, window):
        return jax.lax.scan(AGENT.fitting().recall, window.start_memory, window.before)[0]

    def scrambled(self, window):
        """An idle row's outlook is no leftover: a truncated episode is bootstrapped from it."""
        scrambled = super().scrambled(window)
        return scrambled.replace(extras=scrambled.extras._replace(outlook=window.extras.outlook))


@functools.cache
def trained():
    """The contract's agent state before its last update, and the window that it plays next."""
    state, window, _, _ = TestContract.case().updates[-1]
    return state.agent, jax.device_get(window)


def random_like(shapes):
    random = np.random.default_rng(0)
    return jax.tree.map(lambda x: random.normal(size=x.shape).astype(x.dtype), shapes)


class Stamp(ModelFitting):
    """A known model: it moves the picture one cell to the right, and paints the class whose number
    is the action into the corner. Event a is certain after action a."""

    def predict(self, spec, params, frame, action):
        cells = -jnp.abs(frame[..., None, :] - jnp.array(PALETTE)).sum(-1)
        cells = jnp.roll(cells, 1, -2).at[:, 0, 0].set(jax.nn.one_hot(action, len(PALETTE)))
        return cells, 100 * jax.nn.one_hot(action, 4) - 50


class Stamping(I2A):
    def fitting(self):
        return Stamp()


@pytest.mark.parametrize("full_rollout", [True, False])
def test_rollouts_start_with_each_action_and_go_on_with_the_rollout_policy(full_rollout):
    state, window = trained()
    agent, frame = Stamping(depth=3, full_rollout=full_rollout), window.steps.obs[0, 0].round()
    agent = agent.replace(hidden_sizes=AGENT.hidden_sizes, trunk_channels=AGENT.trunk_channels)
    policy = state.shared["rollout_policy"]
    policy = policy._replace(params=random_like(policy.params))
    state = state.replace(shared=state.shared | {"rollout_policy": policy})
    noise = 3 * random_like(jax.eval_shape(lambda key: agent.noise(SPEC, key), KEY).rollouts)
    outlook = jax.device_get(jax.jit(agent.imagine)(state, frame, noise))

    imitation = jax.jit(lambda frames: agent.imitation(SPEC, policy.params, frames).logits)
    frames = np.stack([frame] * (5 if full_rollout else 1))
    for step in range(3):
        actions = (np.asarray(imitation(frames)) + noise[step]).argmax(-1)
        if full_rollout and step == 0:
            actions = np.arange(5)
        frames = np.roll(frames, 1, 2)
        frames[:, 0, 0] = np.array(PALETTE)[actions]
        np.testing.assert_array_equal(outlook.frames[step], frames)
        rewards = 0.1 + np.array([-0.1, -5, -10, -20, 0])[actions]
        np.testing.assert_allclose(outlook.rewards[step], rewards, atol=1e-5)


def test_the_copy_model_sees_its_own_frame_with_the_same_network_and_one_stage():
    state, window = trained()
    copy, frame = AGENT.replace(copy_model=True), window.steps.obs[0, 0]
    outlook = copy.imagine(state, frame, np.zeros((2, 1, 5)))
    np.testing.assert_array_equal(outlook.frames, [[frame], [frame]])
    np.testing.assert_array_equal(outlook.rewards, 0)
    own = jax.eval_shape(lambda key: copy.init(SPEC, key), KEY).shared
    chex.assert_trees_all_equal_shapes(own["agent"], state.shared["agent"])
    assert [stage.agent for stage in copy.stages(10)] == [copy]


def test_the_policy_reads_its_own_rollouts_and_none_of_its_batch_mates():
    state, window = trained()
    rows, record = select(window.before, 0), select(window.extras, 0)
    noise = jaxrl.agents.i2a.agent.Noise(np.zeros((4, 5), np.float32), record.noise)
    act = jax.jit(lambda rows: rollout.act(AGENT, state, (rows.obs,), rows, noise, False)[2].logits)
    logits = np.asarray(act(rows))
    beside_others = np.asarray(act(rows.replace(obs=rows.obs[[3, 1, 0, 0]])))
    np.testing.assert_array_equal(beside_others[1], logits[1])
    assert not np.array_equal(beside_others[0], logits[0])

    @jax.jit
    def scored(outlook):  # as learning does it, for a whole window at once
        agent, params = AGENT.actor_critic(SPEC), state.shared["agent"]["model"].params
        steps = window.before.replace(obs=outlook)
        return agent.unroll(AGENT.outlook_spec(SPEC), params, ((), ()), steps)[1].logits

    outlook, recorded = window.extras.outlook, window.extras.logits
    np.testing.assert_allclose(scored(outlook), recorded, atol=1e-6)
    for name in ("frames", "rewards"):
        other = outlook._replace(**{name: 1 - getattr(outlook, name)})
        assert not np.allclose(scored(other), recorded, atol=1e-6)


def test_distillation_lowers_the_kl_and_moves_only_the_rollout_policy():
    state, window = trained()
    teacher = np.broadcast_to(np.float32([2, 0, -1, 0, 1]), window.extras.logits.shape)
    window = window.replace(extras=window.extras._replace(logits=teacher))
    learn = jax.jit(lambda agent, state: agent.learn(state, window, KEY, 0.0, None))
    distilling, after, kls = AGENT.replace(learning_rate=0.0), state, []
    for _ in range(100):
        after, metrics = learn(distilling, after)
        kls.append(float(metrics["distillation_kl"]))
    assert 0 <= kls[-1] + 1e-6 < kls[0] / 10
    models = [s.shared["agent"]["model"] for s in (state, after)]
    chex.assert_trees_all_equal(*(x._replace(params=x.params | {"scales": ()}) for x in models))

    still = AGENT.replace(distillation_learning_rate=0.0, late_model_learning_rate=0.0)
    after, _ = learn(still, state)
    chex.assert_trees_all_equal(*(s.shared["rollout_policy"].params for s in (state, after)))
    chex.assert_trees_all_equal(*(s.shared["environment_model"] for s in (state, after)))


def test_the_model_learns_no_reset_death_or_new_level_but_the_events_of_the_last_two():
    updates = TestContract.case().updates
    state, window = next((state.agent, w) for state, w, *_ in updates if not w.valid.all())
    window = jax.device_get(window)
    labels, idle = window.steps.labels, np.concatenate([np.zeros((1, 4), bool), ~window.valid])
    jumps = ~idle & (np.arange(4) == 1)
    assert idle.any()

    @jax.jit
    def loss(**changed):
        steps = window.steps.replace(labels=labels | {"follows": ~jumps} | changed)
        params = state.shared["environment_model"]
        return AGENT.fitting().loss(SPEC, None, params, window.replace(steps=steps))[0]

    def spoiled(name, where):
        x = labels[name].copy()
        x[where] = x[where] == 0
        return loss(**{"cells": labels["cells"], "events": labels["events"], name: x})

    original = spoiled("cells", np.zeros_like(idle))
    assert spoiled("cells", idle | jumps) == spoiled("events", idle) == original
    assert spoiled("cells", ~idle & ~jumps) != original != spoiled("events", jumps)


def test_a_sprite_is_placed_only_if_it_is_in_the_right_cell_and_no_other():
    cells = np.array([[[PLAYER, 0]]] * 4 + [[[0, 0]]])
    guess = np.array([[[PLAYER, 2]], [[PLAYER, PLAYER]], [[0, 0]], [[PLAYER, 0]], [[0, 0]]])
    mask = np.array([True, True, True, False, True])
    accuracy = jax.jit(lambda: placement_accuracy(guess, cells, (PLAYER,), mask, None))()
    assert accuracy == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("chances", "shown"),
    [
        ([0.4, 0.3, 0.3, 0], [0]),  # cell by cell, it would vanish
        ([0.55, 0.6, 0, 0], [1]),  # or double
        ([0.1, 0.9, 0.6, 0.4], [1, 2]),
        ([0.2, 0.2, 0, 0], []),
        ([0.9] * (MOST_COUNTED + 2) + [0.4], [*range(MOST_COUNTED + 2)]),
    ],
)
def test_a_sprite_is_painted_as_often_as_the_model_expects_it(chances, shown):
    probabilities = np.full((1, len(chances), len(PALETTE)), 1e-9)
    probabilities[..., FOOD] += 1 - np.array(chances)
    probabilities[..., [GHOST, EDIBLE_GHOST]] += np.outer(chances, [0.45, 0.55])
    sprites = [(PLAYER,), (GHOST, EDIBLE_GHOST)]
    [cells] = jax.jit(lambda x: likeliest_cells(x, sprites))(np.log(probabilities)).tolist()
    assert cells == [EDIBLE_GHOST if cell in shown else FOOD for cell in range(len(chances))]


def test_the_models_past_fades_and_starts_anew_with_each_episode():
    rows = select(trained()[1].steps, (slice(None), 0))
    frames = np.broadcast_to(np.float32([1, 0, 0, 0.5])[:, None, None, None], rows.obs.shape)
    rows = rows.replace(obs=frames, first=np.array([True, False, False, True]))
    fitting = AGENT.fitting().replace(history=0.25)
    _, (past,) = jax.lax.scan(fitting.recall, fitting.initial_memory(SPEC), rows)
    assert past[:, 0, 0, 0].tolist() == [1, 1, 0.25, 0.5]


def test_the_encoder_reads_the_reward_and_then_the_scaled_events():
    state, window = trained()
    agent = Stamping(depth=1, event_scale=3.0, hidden_sizes=(6,), trunk_channels=3)
    outlook = jax.jit(agent.imagine)(state, window.steps.obs[0, 0], np.zeros((1, 5, 5), np.float32))
    expected = np.column_stack([0.1 + np.array([-0.1, -5, -10, -20, 0]), 3 * np.eye(5, 4)])
    np.testing.assert_allclose(outlook.rewards[0], expected, atol=1e-5)


def test_the_last_stage_starts_out_playing_as_the_baseline_did():
    (fresh, window), fitting = trained(), AGENT.fitting()
    previous = random_like(jax.eval_shape(lambda key: fitting.init(SPEC, key), KEY))
    previous = jax.tree.map(lambda x: x / 4, previous)
    state = AGENT.stages(1)[-1].hand_over(previous, fresh)

    def play(agent, spec, shared, obs):
        steps, params = window.before.replace(obs=obs), shared["model"].params
        _, policy, values = agent.unroll(spec, params, agent.initial_memory(spec), steps)
        return policy.logits, values

    own = AGENT.actor_critic(SPEC), AGENT.outlook_spec(SPEC), state.shared["agent"]
    baseline = fitting.baseline, SPEC, previous.shared["baseline"]
    chex.assert_trees_all_close(
        jax.jit(lambda: play(*own, window.extras.outlook))(),
        jax.jit(lambda: play(*baseline, window.before.obs))(),
        atol=1e-5,
    )


def test_a_block_stays_aligned_with_the_grid():
    block, x = Block(8, 4), np.zeros((8, 13, 15, 2), np.float32)
    x[:, 5, 6, 0] = x[:, 6, 7, 1] = 1
    params = jax.tree.map(np.abs, random_like(jax.eval_shape(block.init, KEY, x)))
    y = np.asarray(jax.jit(block.apply)(params, x)).swapaxes(0, -1)
    assert y.shape == (2, 13, 15, 16)
    np.testing.assert_allclose(y[0, 2:-3, 2:-3], y[1, 3:-2, 3:-2], rtol=1e-5)
    touched = np.argwhere(~np.isclose(y[0, 2:-2, 2:-2], y[0, 9, 11]).all(-1)) + 2
    assert (touched.min(0).tolist(), touched.max(0).tolist()) == ([3, 4], [6, 7])


def test_the_earlier_stages_get_their_settings_and_count_frames():
    values = dict(zip(FITTING, [7, 0.25, 12, 3, 5, 9, 0.5, 0.75], strict=True))
    own = {f"model_{name}": value for name, value in values.items()}
    agent = I2A(**own, beta1=0.5, beta2=0.6, epsilon=0.7, baseline_steps=800, model_steps=224)
    stages = agent.stages(1600)
    assert [iterations_for(s.agent, ENV, s.steps) for s in stages] == [10, 2, 20]
    assert {name: getattr(stages[1].agent, name) for name in values} == values
    for a2c in (stages[0].agent, agent.actor_critic(SPEC)):
        assert (a2c.beta1, a2c.beta2, a2c.epsilon) == (0.5, 0.6, 0.7)


def test_the_model_stage_plays_the_baseline_that_it_took_over_and_explores():
    fitting, row = AGENT.fitting(), select(trained()[1].before, (0, 0))
    fresh = random_like(jax.eval_shape(lambda key: fitting.init(SPEC, key), KEY))
    baseline = jax.tree.map(np.zeros_like, fresh.shared["baseline"])
    baseline["model"].params["policy"]["head"]["logits"]["bias"][3] = 100
    state = AGENT.stages(1)[1].hand_over(fresh.replace(shared=baseline), fresh)

    @jax.jit
    def actions(agent):
        def one(key):
            return agent.act(state, (row.obs,), row, agent.noise(SPEC, key), False)[0]

        return jax.vmap(one)(jax.random.split(KEY, 1000))

    assert set(actions(fitting.replace(exploration=0.0)).tolist()) == {3}
    shares = np.bincount(actions(fitting.replace(exploration=0.5))) / 1000
    np.testing.assert_allclose(shares, [0.1, 0.1, 0.1, 0.6, 0.1], atol=0.05)


def test_unsuitable_environments_are_refused():
    unlabelled = jaxrl.make_env("tests.probes:Clock")
    with pytest.raises(BadInput, match="labels its cells"):
        check(AGENT, unlabelled)
    with pytest.raises(BadInput, match="frame_stack"):
        check(AGENT, jaxrl.make_env(ENV, frame_stack=2))
    with pytest.raises(BadInput, match="normalize_observations"):
        check(NormalizeObservations(AGENT), ENV)
    window = trained()[1]
    window = window.replace(steps=window.steps.replace(labels={"cells": window.steps.first}))
    with pytest.raises(BadInput, match="lack events, follows"):
        AGENT.fitting().loss(SPEC, None, None, window)


@pytest.mark.parametrize("preset", [None, "small"])
def test_a2c_gets_the_same_maze_frames_and_settings_as_i2a(preset):
    a2c, i2a = (resolve(name, "MiniPacman-hunt", preset=preset) for name in ("a2c", "i2a"))
    stages = i2a.make_agent({}).stages(i2a.run.steps)
    for_boxes = {"initial_std": 1.0, "scale_actions": False}
    assert (
        vars(a2c.make_agent({})) | {"owner": stages[-1].agent} == vars(stages[0].agent) | for_boxes
    )
    assert a2c.make_env({}) == i2a.make_env({})
    assert a2c.run.steps == sum(stage.steps for stage in stages)


def run(out, agent=AGENT, mode="avoid", **settings):
    brief = {"steps": 24, "log_every": 1, "tensorboard": False, "count_idle_steps": True}
    settings = {"env_options": MAZE, "quiet": True, **brief, **settings}
    return jaxrl.runs.run(agent, f"MiniPacman-{mode}", out, **settings)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """An uninterrupted run. To spare compilations until the module ends, equal stages share their
    programs, and final evaluations are left out."""
    programs = {}

    def stage_programs(runs, steps, devices):
        stages = plan.stage_programs(runs, steps, devices)
        return [(s, programs.setdefault((s.agent, runs[0].env), p)) for s, p in stages]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(group, "stage_programs", stage_programs)
        patch.setattr(group.Group, "evaluate", lambda self, greedy: {})
        run(folder := tmp_path_factory.mktemp("whole"))
        yield folder


def test_interrupting_every_stage_and_resuming_is_exact(whole, tmp_path):
    interrupted = []

    def interrupt(row):
        if row["stage"] not in interrupted:
            interrupted.append(row["stage"])
            signal.raise_signal(signal.SIGINT)

    summary = run(tmp_path, callback=interrupt)
    for stage in range(3):
        assert (summary["runs"][0]["status"], interrupted[-1]) == ("interrupted", stage)
        summary = jaxrl.runs.resume(tmp_path, callback=interrupt, quiet=True)
    assert summary["runs"][0]["status"] == "finished"
    assert (tmp_path / "metrics.csv").read_text() == (whole / "metrics.csv").read_text()
    chex.assert_trees_all_equal(jaxrl.load(tmp_path)[1], jaxrl.load(whole)[1])

    rows = []
    jaxrl.runs.resume(tmp_path, steps=36, callback=rows.append, quiet=True)
    assert [(row["stage"], row["update"]) for row in rows] == [(2, 7)]


def test_another_mode_reuses_a_saved_model(whole, tmp_path):
    rows = []
    run(
        tmp_path,
        AGENT.replace(late_model_learning_rate=None),
        mode="hunt",
        reuse=str(whole),
        callback=rows.append,
    )
    assert [(row["stage"], row["update"]) for row in rows] == [(2, 1), (2, 2)]
    models = [jaxrl.load(path)[1].agent.shared["environment_model"] for path in (whole, tmp_path)]
    chex.assert_trees_all_equal(*models)


def test_an_unsuitable_reuse_is_refused_before_a_folder_is_made(whole, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(BadInput, match="this agent has none"):
        run(out, "a2c", reuse=str(whole))
    with pytest.raises(BadInput, match="There is no folder"):
        run(out, "a2c", reuse=str(tmp_path / "missing"))
    assert not out.exists()

    state, take = trained()[0], AGENT.stages(1)[-1].hand_over
    with pytest.raises(BadInput, match="no environment model"):
        take(state.replace(shared=state.shared["agent"]), state)
    with pytest.raises(BadInput, match="another size"):
        take(jax.tree.map(lambda x: x[None], state), state)
