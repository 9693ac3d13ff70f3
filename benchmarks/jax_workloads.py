"""JAX programs to race against XLA. Each workload gives a function and its arguments."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

MILLION = 1_000_000


class Transformer(nn.Module):
    vocabulary: int
    width: int
    layers: int

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(self.vocabulary, self.width)(tokens)
        x += self.param("positions", nn.initializers.normal(0.02), x.shape[1:])
        for _ in range(self.layers):
            x += nn.MultiHeadDotProductAttention(num_heads=4)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.vocabulary)(nn.LayerNorm()(x))


class Cnn(nn.Module):
    width: int

    @nn.compact
    def __call__(self, images):
        x = nn.max_pool(nn.relu(nn.Conv(self.width, (3, 3))(images)), (2, 2), (2, 2))
        x = nn.avg_pool(nn.relu(nn.Conv(2 * self.width, (3, 3))(x)), (2, 2), (2, 2))
        return nn.Dense(10)(nn.relu(nn.Dense(8 * self.width)(x.reshape(len(x), -1))))


def training_step(model, inputs, labels):
    """One step of AdamW on the cross-entropy. It gives the new weights, the optimizer's new state and the loss."""
    optimizer = optax.adamw(1e-3)

    def step(weights, state, inputs, labels):
        def loss_of(weights):
            return optax.softmax_cross_entropy_with_integer_labels(model.apply(weights, inputs), labels).mean()

        loss, gradients = jax.value_and_grad(loss_of)(weights)
        updates, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state, loss

    weights = jax.jit(model.init)(jax.random.key(0), inputs)
    return step, (weights, jax.jit(optimizer.init)(weights), jnp.asarray(inputs), jnp.asarray(labels))


def train_transformer(batch=8, length=128, vocabulary=1000, width=256, layers=2):
    tokens = np.random.default_rng(0).integers(vocabulary, size=(batch, length + 1), dtype=np.int32)
    return training_step(Transformer(vocabulary, width, layers), tokens[:, :-1], tokens[:, 1:])


def train_cnn(batch=32, side=32, width=32):
    generator = np.random.default_rng(0)
    images = generator.standard_normal((batch, side, side, 3), np.float32)
    return training_step(Cnn(width), images, generator.integers(10, size=batch, dtype=np.int32))


def ode(steps=100_000):
    """A damped pendulum, by the fourth-order Runge-Kutta method, keeping the whole path."""

    def slope(y):
        return jnp.stack([y[1], -0.1 * y[1] - jnp.sin(y[0])])

    def advance(y, _, h=1e-3):
        k1 = slope(y)
        k2 = slope(y + h / 2 * k1)
        k3 = slope(y + h / 2 * k2)
        y += h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(y + h * k3))
        return y, y

    return lambda y: lax.scan(advance, y, length=steps)[1], (jnp.array([1.0, 0.0]),)


def loop(steps=100_000):
    def advance(i, x):
        return 0.5 * jnp.roll(x, 1) + jnp.tanh(x) / (1 + i % 3)

    return lambda x: lax.fori_loop(0, steps, advance, x), (_normal(16),)


def kalman_filter(steps=1000):
    """A loop with a small linear solve in each step."""

    def run(motion, sensor, readings):
        def advance(belief, reading):
            mean, covariance = motion @ belief[0], motion @ belief[1] @ motion.T + 0.1 * jnp.eye(4)
            spread = sensor @ covariance @ sensor.T + jnp.eye(2)
            gain = jnp.linalg.solve(spread, sensor @ covariance).T
            mean += gain @ (reading - sensor @ mean)
            return (mean, covariance - gain @ spread @ gain.T), mean

        return lax.scan(advance, (jnp.zeros(4), jnp.eye(4)), readings)[1]

    return run, (0.3 * _normal(4, 4), _normal(2, 4), _normal(steps, 2))


def _normal(*dims):
    return jnp.asarray(np.random.default_rng(0).standard_normal(dims, np.float32))


def _scatter():
    indices = jnp.asarray(np.random.default_rng(1).integers(MILLION, size=MILLION, dtype=np.int32))
    return lambda x, i: jnp.zeros_like(x).at[i].add(x), (_normal(MILLION), indices)


WORKLOADS = {
    "train-transformer": train_transformer,
    "train-cnn": train_cnn,
    "ode-100k": ode,
    "loop-100k": loop,
    "kalman-1k": kalman_filter,
    "sort-1m": lambda: (jnp.sort, (_normal(MILLION),)),
    "argsort-1m": lambda: (jnp.argsort, (_normal(MILLION),)),
    "scatter-1m": _scatter,
    "cumsum-1m": lambda: (jnp.cumsum, (_normal(MILLION),)),
    "fft-1m": lambda: (jnp.fft.fft, (_normal(MILLION).astype(jnp.complex64),)),
    "fft-1024x256": lambda: (jnp.fft.fft, (_normal(1024, 256).astype(jnp.complex64),)),
    "fft-2^20": lambda: (jnp.fft.fft, (_normal(2**20).astype(jnp.complex64),)),
}
