// RLtools' PPO on its own Pendulum, with the settings of its benchmark. For each seed on standard
// input it trains once, and prints the seconds and the mean return of 128 greedy episodes.
#include <chrono>
#include <iostream>

#include <rl_tools/operations/cpu_mux.h>
#include <rl_tools/nn/optimizers/adam/instance/operations_generic.h>
#include <rl_tools/nn/operations_cpu_mux.h>  // without it, no product reaches BLAS
#include <rl_tools/nn/layers/standardize/operations_generic.h>
#include <rl_tools/nn_models/mlp_unconditional_stddev/operations_generic.h>
#include <rl_tools/nn_models/sequential/operations_generic.h>
#include <rl_tools/nn/optimizers/adam/operations_generic.h>
#include <rl_tools/rl/environments/pendulum/operations_cpu.h>
#include <rl_tools/rl/algorithms/ppo/loop/core/config.h>
#include <rl_tools/rl/loop/steps/evaluation/config.h>
#include <rl_tools/rl/algorithms/ppo/loop/core/operations_generic.h>
#include <rl_tools/rl/loop/steps/evaluation/operations_generic.h>

namespace rlt = rl_tools;
namespace ppo = rlt::rl::algorithms::ppo;
using Device = rlt::devices::DEVICE_FACTORY<>;
using Index = Device::index_t;
using Types = rlt::numeric_types::Policy<float>;
using Pendulum = rlt::rl::environments::Pendulum<rlt::rl::environments::pendulum::Specification<float, Index>>;

struct Settings : ppo::loop::core::DefaultParameters<Types, Index, Pendulum> {
    static constexpr Index N_ENVIRONMENTS = 4, ON_POLICY_RUNNER_STEPS_PER_ENV = 1024;
    static constexpr Index BATCH_SIZE = 256, STEP_LIMIT = 74, EPISODE_STEP_LIMIT = 200;
    static constexpr bool NORMALIZE_OBSERVATIONS = true;
    struct PPO_PARAMETERS : ppo::DefaultParameters<Types, Index, BATCH_SIZE> {
        static constexpr Index N_EPOCHS = 2;
        static constexpr float GAMMA = 0.9, INITIAL_ACTION_STD = 2, ACTION_ENTROPY_COEFFICIENT = 0;
    };
};
using Config = ppo::loop::core::Config<Types, Index, Device::SPEC::RANDOM::ENGINE<>, Pendulum, Settings>;

int main() {
    Device device;
    for (Index seed; std::cin >> seed;) {
        auto& state = *new Config::State<Config>;
        rlt::malloc(device, state);
        rlt::init(device, state, seed);
        auto began = std::chrono::steady_clock::now();
        while (state.step < Settings::STEP_LIMIT) rlt::step(device, state);
        std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - began;

        using Episodes = rlt::rl::utils::evaluation::Specification<Types, Index, Pendulum, 128, 200>;
        rlt::rl::utils::evaluation::Result<Episodes> result;
        rlt::rl::environments::DummyUI ui;
        Pendulum env;
        rlt::evaluate(device, env, ui, rlt::get_actor(state), result, state.rng, rlt::Mode<rlt::mode::Evaluation<>>{});
        std::cout << seconds.count() << " " << result.returns_mean << std::endl;
        rlt::free(device, state);
        delete &state;
    }
}
