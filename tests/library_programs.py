"""Steps of real scientific libraries, as their documentation has people write them."""

import jax
import jax.numpy as jnp
import numpy as np


def _regression_data(rows=40, columns=3):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns)).astype("float32")
    return jnp.asarray(x), jnp.asarray(x @ rng.normal(size=columns) > 0, "float32")


def _log_density(x, y):
    def log_density(position):
        logits = x @ position["weights"] + position["bias"]
        likelihood = jnp.sum(y * logits - jnp.logaddexp(0.0, logits))
        return likelihood - 0.5 * jnp.sum(position["weights"] ** 2) - 0.5 * position["bias"] ** 2

    return log_density


def diffrax_training():
    import diffrax
    import equinox as eqx
    import optax

    field = eqx.nn.MLP(2, 2, 16, 2, activation=jax.nn.softplus, key=jax.random.key(0))
    weights, rest = eqx.partition(field, eqx.is_array)
    optimiser, times = optax.adam(3e-3), jnp.linspace(0, 1, 8)

    def solve(weights, start):
        term = diffrax.ODETerm(lambda t, y, _: eqx.combine(weights, rest)(y))
        controller = diffrax.PIDController(rtol=1e-3, atol=1e-6)
        return diffrax.diffeqsolve(
            term,
            diffrax.Tsit5(),
            0.0,
            1.0,
            0.1,
            start,
            stepsize_controller=controller,
            saveat=diffrax.SaveAt(ts=times),
            max_steps=64,
        ).ys

    def step(weights, state, paths):
        def loss(weights):
            return jnp.mean((jax.vmap(solve, (None, 0))(weights, paths[:, 0]) - paths) ** 2)

        value, gradients = jax.value_and_grad(loss)(weights)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(weights, updates), state, value

    return step, (weights, optimiser.init(weights), jnp.ones((4, 8, 2)))


def diffrax_stiff():
    import diffrax

    def robertson(t, y, rates):
        a, b, c = rates[0] * y[0], rates[1] * y[1] * y[2], rates[2] * y[1] ** 2
        return jnp.stack([b - a, a - b - c, c])

    def solve(start, rates):
        controller = diffrax.PIDController(rtol=1e-4, atol=1e-6)
        return diffrax.diffeqsolve(
            diffrax.ODETerm(robertson),
            diffrax.Kvaerno3(),
            0.0,
            10.0,
            2e-4,
            start,
            rates,
            stepsize_controller=controller,
        ).ys

    return solve, (jnp.array([1.0, 0.0, 0.0]), jnp.array([0.04, 1e4, 3e7]))


def diffrax_stochastic():
    import diffrax

    def solve(start, key):
        noise = diffrax.VirtualBrownianTree(0.0, 1.0, 1e-2, (3,), key)
        terms = diffrax.MultiTerm(
            diffrax.ODETerm(lambda t, y, _: -y),
            diffrax.ControlTerm(lambda t, y, _: 0.1 * jnp.diag(y), noise),
        )
        saved = diffrax.SaveAt(steps=True)
        return diffrax.diffeqsolve(
            terms, diffrax.Euler(), 0.0, 1.0, 0.05, start, saveat=saved, max_steps=32
        ).ys

    return solve, (jnp.ones(3), jax.random.PRNGKey(0))


def _eight_schools(sigma, y):
    import numpyro
    from numpyro import distributions

    mu = numpyro.sample("mu", distributions.Normal(0, 5))
    tau = numpyro.sample("tau", distributions.HalfCauchy(5))
    with numpyro.plate("schools", len(sigma)):
        theta = numpyro.sample("theta", distributions.Normal(mu, tau))
        numpyro.sample("y", distributions.Normal(theta, sigma), obs=y)


def numpyro_nuts():
    from numpyro.infer import NUTS

    data = jnp.linspace(9, 18, 8), jnp.linspace(-3, 28, 8)
    kernel = NUTS(_eight_schools)
    state = kernel.init(jax.random.PRNGKey(0), 100, model_args=data, model_kwargs={})
    return lambda state, *data: kernel.sample(state, data, {}), (state, *data)


def numpyro_svi():
    from numpyro import optim
    from numpyro.infer import SVI, Trace_ELBO, autoguide

    data = jnp.linspace(9, 18, 8), jnp.linspace(-3, 28, 8)
    guide = autoguide.AutoMultivariateNormal(_eight_schools)
    svi = SVI(_eight_schools, guide, optim.Adam(0.01), Trace_ELBO(num_particles=4))
    return svi.stable_update, (svi.init(jax.random.PRNGKey(0), *data), *data)


def blackjax_nuts():
    import blackjax

    def sample(key, position, x, y):
        nuts = blackjax.nuts(_log_density(x, y), 0.1, jnp.ones(4))

        def step(state, key):
            state, _ = nuts.step(key, state)
            return state, state.position

        return jax.lax.scan(step, nuts.init(position), jax.random.split(key, 10))[1]

    position = {"weights": jnp.zeros(3), "bias": jnp.zeros(())}
    return sample, (jax.random.PRNGKey(0), position, *_regression_data())


def blackjax_adaptation():
    import blackjax

    def adapt(key, position, x, y):
        warmup = blackjax.window_adaptation(
            blackjax.hmc, _log_density(x, y), num_integration_steps=5
        )
        (state, parameters), _ = warmup.run(key, position, 50)
        return state.position, parameters["step_size"]

    position = {"weights": jnp.zeros(3), "bias": jnp.zeros(())}
    return adapt, (jax.random.PRNGKey(0), position, *_regression_data())


def blackjax_smc():
    import blackjax
    from blackjax.smc import extend_params, resampling

    moves = {"step_size": 1e-2, "inverse_mass_matrix": jnp.eye(2), "num_integration_steps": 5}
    smc = blackjax.adaptive_tempered_smc(
        lambda x: -0.5 * jnp.sum(x**2),
        lambda x: -jnp.sum((x**2 - 1) ** 2),
        blackjax.hmc.build_kernel(),
        blackjax.hmc.init,
        extend_params(moves),
        resampling.systematic,
        0.5,
        num_mcmc_steps=2,
    )
    return smc.step, (jax.random.PRNGKey(0), smc.init(jnp.ones((100, 2))))


def optimistix_least_squares():
    import optimistix

    def residuals(parameters, data):
        times, values = data
        return parameters[0] * jnp.exp(-parameters[1] * times) + parameters[2] - values

    def loss(values, times):
        solver = optimistix.LevenbergMarquardt(rtol=1e-5, atol=1e-5)
        fitted = optimistix.least_squares(residuals, solver, jnp.ones(3), (times, values))
        return jnp.sum(fitted.value**2)

    times = jnp.linspace(0, 2, 20)
    return jax.value_and_grad(loss), (2 * jnp.exp(-times), times)


def optimistix_bfgs():
    import optimistix

    def rosenbrock(x, scale):
        return jnp.sum(scale * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    def minimise(start, scale):
        solver = optimistix.BFGS(rtol=1e-4, atol=1e-4)
        return optimistix.minimise(rosenbrock, solver, start, scale, throw=False).value

    return jax.vmap(minimise, (0, None)), (jnp.zeros((4, 5)), jnp.float32(10))


def optimistix_newton():
    import optimistix

    def loss(matrix, start):
        newton = optimistix.Newton(rtol=1e-6, atol=1e-6)
        root = optimistix.root_find(lambda y, a: jnp.tanh(a @ y) - y + 1, newton, start, matrix)
        iteration = optimistix.FixedPointIteration(rtol=1e-4, atol=1e-4)
        fixed = optimistix.fixed_point(
            lambda y, a: jnp.cos(a @ y), iteration, root.value, matrix, throw=False
        )
        least = optimistix.minimise(
            lambda y, a: jnp.sum((a @ y - 1) ** 2),
            optimistix.NelderMead(rtol=1e-3, atol=1e-3),
            start,
            jax.lax.stop_gradient(matrix),
            throw=False,
        )
        return fixed.value.sum() + least.value.sum()

    return jax.grad(loss), (jnp.eye(4), jnp.ones(4))


_PENDULUM = """
<mujoco>
  <worldbody>
    <geom type="plane" size="2 2 .1"/>
    <body pos="0 0 .5">
      <freejoint/>
      <geom size=".1"/>
      <body pos="0 0 .3">
        <joint name="hinge" axis="0 1 0" range="-60 60"/>
        <geom type="capsule" size=".04 .1"/>
      </body>
    </body>
  </worldbody>
  <actuator><motor joint="hinge"/></actuator>
</mujoco>
"""


def mjx_step():
    import mujoco
    from mujoco import mjx

    model = mjx.put_model(mujoco.MjModel.from_xml_string(_PENDULUM))
    data = mjx.make_data(model)

    def step(position, control):
        after = mjx.step(model, data.replace(qpos=position, ctrl=control))
        return after.qpos, after.qvel

    return jax.vmap(step), (jnp.tile(data.qpos, (16, 1)), jnp.zeros((16, model.nu)))
