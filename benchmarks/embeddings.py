"""A table net with eight embedded columns, through `fit` and in each peer, from the same weights.

python benchmarks/embeddings.py
"""

import jax
import numpy as np
import optax
import torch
from peers import nettk_epoch
from timing import header, race, restart_fairly, row
from workloads import COUNTS, NUMBERS, table_net

import nettk as nt
import solvers

BATCH, STEPS = 128, 200


def outputs(params, codes, numbers, rows_of, join, relu):
    tables, (w1, b1, w2, b2, w3, b3) = params[: len(COUNTS)], params[len(COUNTS) :]
    x = join([*(rows_of(codes[:, k], table) for k, table in enumerate(tables)), numbers], 1)
    return relu(relu(x @ w1.T + b1) @ w2.T + b2) @ w3.T + b3


def torch_epoch(arrays, data, compiled):
    params, f = [torch.tensor(x, requires_grad=True) for x in arrays], torch.nn.functional
    data, rule = [torch.from_numpy(x) for x in data], torch.optim.Adam(params, fused=True)

    def loss(codes, numbers, y):
        return f.cross_entropy(outputs(params, codes, numbers, f.embedding, torch.cat, f.relu), y)

    loss = torch.compile(loss, dynamic=False) if compiled else loss

    def epoch():
        for rows in torch.randperm(len(data[0])).split(BATCH):
            rule.zero_grad()
            loss(*(x[rows] for x in data)).backward()
            rule.step()

    return epoch


def jax_epoch(arrays, data, scan):
    rule, rng = optax.adam(1e-3), np.random.default_rng(0)
    state, data = jax.device_put(((arrays, rule.init(arrays)), data))

    def loss(params, codes, numbers, y):
        found = outputs(params, codes, numbers, lambda k, table: table[k], jax.numpy.concatenate, jax.nn.relu)
        return optax.softmax_cross_entropy_with_integer_labels(found, y).mean()

    def step(state, rows, data):
        value, gradients = jax.value_and_grad(loss)(state[0], *(x[rows] for x in data))
        changes, memory = rule.update(gradients, state[1])
        return (optax.apply_updates(state[0], changes), memory), value

    def steps(state, rows, data):
        return jax.lax.scan(lambda state, rows: step(state, rows, data), state, rows)

    run = jax.jit(steps if scan else step, donate_argnums=0)

    def epoch():
        nonlocal state
        order = rng.permutation(BATCH * STEPS).astype(np.int32).reshape(-1, BATCH)
        for rows in [order] if scan else order:
            state, _ = run(state, rows, data)
        jax.block_until_ready(state)

    return epoch


def main():
    rng, net = np.random.default_rng(0), table_net()
    codes = rng.integers(COUNTS, size=(BATCH * STEPS, len(COUNTS)))
    numbers = rng.standard_normal((len(codes), NUMBERS), np.float32)
    y = np.int64(numbers[:, 0] + codes[:, 2] % 3 + rng.standard_normal(len(codes)) > 1)
    x, arrays, data = (
        np.float32(np.hstack([codes, numbers])),
        [*net.state_dict().values()],
        (codes, numbers, y),
    )
    expected = outputs(arrays, codes[:9], numbers[:9], lambda k, w: w[k], np.concatenate, lambda h: h.clip(0))
    np.testing.assert_allclose(net(x[:9]), expected, atol=1e-5)
    times = race(
        {
            "nettk": nettk_epoch(nt.Trainer(net, solvers.Adam(), batch_size=BATCH), x, y),
            "PyTorch eager": torch_epoch(arrays, data, compiled=False),
            "torch.compile": torch_epoch(arrays, data, compiled=True),
            "JAX jit": jax_epoch(arrays, data, scan=False),
            "JAX scan": jax_epoch(arrays, data, scan=True),
        }
    )
    ours, *peers = times.values()
    header(*times, "Fastest peer / nettk")
    row(*(f"{1e6 * time / STEPS:.0f} µs" for time in times.values()), f"{min(peers) / ours:.2f}")


if __name__ == "__main__":
    restart_fairly()
    main()
