"""The modules under Flax's transforms, optax, sharding, Orbax and Linen."""

import os
import subprocess
import sys
from pathlib import Path

import flax.linen
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

import heliajax as hj
from tests.support.training import assert_close, assert_same_state, compute_weighted_sum, copy_state, make_normal_data

nn = hj.nn
X = make_normal_data(16, 5, 3)


def make_network(seed=0):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(nn.Quantize(), nn.Conv(3, 4, 3, batch_norm=True, activation="relu", rngs=rngs), nn.Mean(1))


def compute_loss(net, x):
    return compute_weighted_sum(net(x).dequantize())


def test_step_compiles_once_and_checkpoint_resumes_exactly(tmp_path):
    traces = []

    @nnx.jit
    def step(net, optimizer, x):
        traces.append(1)
        optimizer.update(net, nnx.grad(compute_loss)(net, x))

    transform = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01))

    def start_run(seed):
        net = nnx.Sequential(make_network(seed), nn.Dropout(0.2, rngs=nnx.Rngs(seed)))
        return net, nnx.Optimizer(net, transform, wrt=nnx.Param)

    def train(run, steps):
        for i in steps:
            step(*run, X * (1 + i))

    uninterrupted, resumed = start_run(0), start_run(1)
    train(uninterrupted, range(50))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", nnx.state(uninterrupted))
        checkpointer.wait_until_finished()
        nnx.update(resumed, checkpointer.restore(tmp_path / "step", nnx.state(resumed)))
    train(uninterrupted, range(50, 100))
    assert len(traces) == 1
    train(resumed, range(50, 100))
    assert_same_state(resumed, copy_state(uninterrupted))


def test_remat_gives_the_same_gradients_and_counts_a_batch_once():
    plain, rematerialized = make_network(), make_network()
    expected = nnx.jit(nnx.grad(compute_loss))(plain, X)
    actual = nnx.jit(nnx.grad(nnx.remat(compute_loss)))(rematerialized, X)
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-5), actual, expected)
    assert rematerialized.layers[1].norm.count[...] == rematerialized.layers[1].range.count[...] == 1


def test_vmap_and_scan_match_the_batched_integers_and_gradients():
    first, layer = nn.Quantize(range=(-3, 3)), nn.Linear(3, 2, range=(-3, 3), rngs=nnx.Rngs(0))

    def call_in_vmap(layer, quantized):
        mapped = nnx.vmap(lambda layer, row: layer(row), in_axes=(None, 0))
        return mapped(layer, quantized.spread()).collect()

    def call_in_scan(layer, quantized):
        scan = nnx.scan(lambda layer, row: (layer, layer(row)), in_axes=(nnx.Carry, 0))
        _, outputs = scan(layer, quantized.spread())
        return outputs.collect()

    @nnx.jit
    def compute_gradients(layer):
        def compute_loss_with(layer, call):
            y = call(layer, first(X))
            return compute_weighted_sum(y.dequantize()), y.codes

        return [
            nnx.grad(compute_loss_with, has_aux=True)(layer, call)
            for call in (nn.Linear.__call__, call_in_vmap, call_in_scan)
        ]

    (expected, codes), *others = compute_gradients(layer)
    for gradient, actual in others:
        np.testing.assert_array_equal(actual, codes)
        jax.tree.map(lambda a, b: assert_close(a, b, 1e-4), gradient, expected)


def test_collect_gives_one_grid_when_the_range_changes_during_a_scan():
    x = X * np.linspace(1, 0.5, 16, dtype=np.float32)[:, None, None]
    x[:, 0, 0] = np.linspace(4, 5, 16)
    _, y = nnx.jit(nnx.scan(lambda layer, x: (layer, layer(x)), in_axes=(nnx.Carry, 0)))(nn.Quantize(), x)
    assert len(set(np.asarray(y.scale))) > 1
    y = y.collect()
    assert y.scale.shape == ()
    assert_close(y.grid.dequantize(y.codes), x, 0.1)


def test_ensemble_under_vmap_keeps_a_range_per_member():
    members = nnx.vmap(lambda _: nn.Quantize())(np.arange(2))
    nnx.jit(nnx.vmap(lambda layer, x: layer(x).codes))(members, np.stack([X, 3 * X]))
    np.testing.assert_allclose(members.range.bounds[...], np.outer([1, 3], [X.min(), X.max()]), rtol=1e-6)


def test_module_trains_inside_linen():
    class Model(flax.linen.Module):
        @flax.linen.compact
        def __call__(self, x):
            x = nnx.bridge.to_linen(nn.Quantize, skip_rng=True, name="input")(x)
            return nnx.bridge.to_linen(nn.Linear, 3, 2, batch_norm=True, name="layer")(x)

    variables = jax.jit(Model().init)(jax.random.key(0), X)

    @jax.jit
    def step(params, x):
        def compute_loss(params):
            y, state = Model().apply({**variables, "params": params}, x, mutable=True)
            return compute_weighted_sum(y.dequantize()), (y, state)

        return jax.grad(compute_loss, has_aux=True)(params)

    gradient, (y, state) = step(variables["params"], 2 * X)
    kernel = variables["params"]["layer"]["kernel"]
    clipped = jax.numpy.clip(2 * X, 1.5 * X.min(), 1.5 * X.max())
    assert_close(y.dequantize(), jax.nn.standardize(clipped @ kernel, (0, 1)), 0.1)
    assert np.all(gradient["layer"]["kernel"])
    assert state["RangeStat"]["input"]["range"]["count"] > variables["RangeStat"]["input"]["range"]["count"]


def test_ranges_and_statistics_agree_across_devices():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    environment["PYTHONPATH"] = str(Path(__file__).parents[2])
    process = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]


def check_on_two_devices():
    """Runs in a process of its own, because the number of devices is fixed when JAX starts."""
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
    split, shared = jax.P("batch"), jax.P()
    x = X * np.repeat(np.float32([1, 3]), 8)[:, None, None] + 1
    single_device, sharded, mapped = make_network(), make_network(), make_network()
    step = nnx.jit(nnx.grad(compute_loss))
    expected = step(single_device, x)
    actual = step(sharded, jax.device_put(x, jax.NamedSharding(mesh, split)))
    jax.tree.map(lambda a, b: assert_close(a, b, 0.01), actual, expected)
    mapped.set_attributes(axis_name="batch")

    def compute_shard_gradients(net, x):
        return jax.lax.pmean(nnx.grad(compute_loss)(net, x), "batch")

    mapped_step = nnx.shard_map(
        compute_shard_gradients, mesh=mesh, in_specs=(shared, split), out_specs=shared, check_vma=False
    )
    nnx.jit(mapped_step)(mapped, x)
    for net in (sharded, mapped):
        for leaf in jax.tree.leaves(nnx.state(net, nnx.BatchStat)):
            first, second = (shard.data for shard in leaf.addressable_shards)
            np.testing.assert_array_equal(first, second)
        np.testing.assert_array_equal(net.layers[0].range.bounds[...], [x.min(), x.max()])
        for name in ("mean", "var"):
            statistic = np.asarray(getattr(net.layers[1].norm, name)[...])
            assert_close(statistic, np.asarray(getattr(single_device.layers[1].norm, name)[...]), 1e-4)


if __name__ == "__main__":
    check_on_two_devices()
