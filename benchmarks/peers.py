"""An epoch of shuffled training in nettk and in each peer, on the same net, weights and data."""

import numpy as np
from workloads import torch_model, torch_solver

import nettk as nt
import solvers


def nettk_epoch(trainer, x, y):
    return lambda: trainer.fit(x, y, epochs=trainer.epochs + 1, progress=False)


def torch_epoch(net, solver, batch, x, y, compiled=False, channels_last=True):
    import torch

    model, x, y = torch_model(net), torch.from_numpy(x), torch.from_numpy(y)
    if x.ndim == 4 and channels_last:
        model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
    rule = torch_solver(solver, [p for p in model.parameters() if p.requires_grad])

    def loss(x, y):
        return torch.nn.functional.cross_entropy(model(x), y)

    if compiled:
        torch.compiler.reset()
        loss = torch.compile(loss, dynamic=False)

    def epoch():
        for rows in torch.randperm(len(x)).split(batch):
            rule.zero_grad()
            loss(x[rows], y[rows]).backward()
            rule.step()

    return epoch


def jax_attention(layer, x, in_weight, in_bias, out_weight, out_bias):
    import jax

    q, k, v = (x @ in_weight + in_bias).reshape(*x.shape[:2], 3, layer.heads, -1).transpose(2, 0, 3, 1, 4)
    scores = jax.numpy.where(np.tri(x.shape[1], dtype=bool), q @ k.mT / q.shape[-1] ** 0.5, -np.inf)
    return (jax.nn.softmax(scores) @ v).swapaxes(1, 2).reshape(x.shape) @ out_weight + out_bias


def jax_final_state(layer, x, weight_ih, weight_hh, bias_ih, bias_hh):
    import jax.numpy as jnp
    from jax import lax, nn

    def gru(state, from_x):
        a, b = jnp.split(from_x, 3, 1), jnp.split(state[0] @ weight_hh + bias_hh, 3, 1)
        r, z = nn.sigmoid(a[0] + b[0]), nn.sigmoid(a[1] + b[1])
        return ((1 - z) * nn.tanh(a[2] + r * b[2]) + z * state[0],), None

    def lstm(state, from_x):
        i, f, g, o = jnp.split(from_x + state[0] @ weight_hh + bias_hh, 4, 1)
        c = nn.sigmoid(f) * state[1] + nn.sigmoid(i) * nn.tanh(g)
        return (nn.sigmoid(o) * nn.tanh(c), c), None

    step, count = (gru, 1) if isinstance(layer, nt.GRU) else (lstm, 2)
    start = (jnp.zeros((len(x), layer.size)),) * count
    return lax.scan(step, start, x.swapaxes(0, 1) @ weight_ih + bias_ih)[0][0]


def jax_forward(layers, paths, params, statistics, x):
    """Channels last, which is XLA's fastest layout on a CPU. Moves `statistics` in place."""
    import jax.numpy as jnp
    from jax import lax, nn

    for layer in layers:
        path, dims = paths[layer], x.ndim - 2
        weight, bias = (params.get(f"{path}.{name}", 0) for name in ("weight", "bias"))
        match layer:
            case nt.Dense():
                x = x @ weight + bias
            case nt.Attention() | nt.GRU() | nt.LSTM():
                function = jax_attention if isinstance(layer, nt.Attention) else jax_final_state
                x = function(layer, x, *(params[f"{path}.{name}"] for name in layer.params))
            case nt.LayerNorm():
                x = nn.standardize(x, epsilon=layer.eps) * weight + bias
            case nt.GELU():
                x = nn.gelu(x, approximate=False)
            case nt.Conv():
                axes = "HW"[:dims]
                x = bias + lax.conv_general_dilated(
                    x,
                    weight,
                    (layer.stride,) * dims,
                    [(layer.padding, layer.padding)] * dims,
                    dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
                    feature_group_count=layer.groups,
                )
            case nt.BatchNorm():
                mean, variance = x.mean(range(dims + 1)), x.var(range(dims + 1))
                for name, value in (("running_mean", mean), ("running_var", variance)):
                    statistics[f"{path}.{name}"] = 0.9 * statistics[f"{path}.{name}"] + 0.1 * value
                x = (x - mean) * (weight * lax.rsqrt(variance + layer.eps)) + bias
            case nt.MaxPool():
                window = (1, *[layer.size] * dims, 1)
                x = lax.reduce_window(x, -jnp.inf, lax.max, window, window, "VALID")
            case nt.GlobalAvgPool():
                x = x.mean(range(1, dims + 1))
            case nt.Flatten():
                x = x.reshape(len(x), -1)
            case nt.Residual():
                x = x + jax_forward(layer.layers, paths, params, statistics, x)
            case _:
                x = getattr(nn, type(layer).__name__.lower())(x)
    return x


def jax_epoch(net, solver, batch, x, y, scan):
    import jax
    import optax

    paths = {layer: path for path, layer in net.select("*").items()}
    arrays = {
        name: a.transpose(*range(2, a.ndim), 1, 0) if a.ndim > 1 else a
        for name, a in net.state_dict().items()
    }
    params = {name: arrays[name] for name in net.params}
    if isinstance(solver, solvers.SGD):
        rule = optax.sgd(solver.lr, solver.momentum)
    else:
        rule = (
            optax.adamw(solver.lr, weight_decay=solver.weight_decay)
            if solver.weight_decay
            else optax.adam(solver.lr)
        )
    state = jax.device_put(
        (params, {name: a for name, a in arrays.items() if "running" in name}, rule.init(params))
    )
    is_sequence = any(isinstance(layer, nt.Attention | nt.GRU | nt.LSTM) for layer in paths)
    data = jax.device_put((x if is_sequence else np.moveaxis(x, 1, -1), y.astype(np.int32)))

    def step(state, rows, data):
        def loss(params, statistics):
            outputs = jax_forward(net.layers, paths, params, statistics := dict(statistics), data[0][rows])
            return optax.softmax_cross_entropy_with_integer_labels(outputs, data[1][rows]).mean(), statistics

        params, statistics, memory = state
        (value, statistics), gradients = jax.value_and_grad(loss, has_aux=True)(params, statistics)
        changes, memory = rule.update(gradients, memory, params)
        return (optax.apply_updates(params, changes), statistics, memory), value

    def steps(state, rows, data):
        return jax.lax.scan(lambda state, rows: step(state, rows, data), state, rows)

    run, rng = jax.jit(steps if scan else step, donate_argnums=0), np.random.default_rng(0)

    def epoch():
        nonlocal state
        order = rng.permutation(len(x)).astype(np.int32).reshape(-1, batch)
        for rows in [order] if scan else order:
            state, _ = run(state, rows, data)
        jax.block_until_ready(state)

    return epoch


PEERS = {
    "PyTorch eager": torch_epoch,
    "torch.compile": lambda *args: torch_epoch(*args, compiled=True),
    "JAX jit": lambda *args: jax_epoch(*args, scan=False),
    "JAX scan": lambda *args: jax_epoch(*args, scan=True),
}
