"""How ranges, learned scales and batch statistics are tracked, frozen and protected from overflow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import heliajax as hj
from heliajax.nn.quantizers import quantize_weights
from tests.support.training import (
    Composite,
    assert_close,
    assert_exported_exactly,
    assert_same_state,
    call_jitted,
    copy_state,
    make_normal_data,
    run_sgd_step,
)

nn = hj.nn
X = make_normal_data(32, 6)


def make_network(**options):
    layer = nn.Linear(6, 4, batch_norm=True, activation="relu", rngs=nnx.Rngs(0))
    return nnx.Sequential(nn.Quantize(**options), layer)


def get_real_range(grid):
    return np.asarray(grid.dequantize(np.int32([grid.low, grid.high])))


def test_relu_range_comes_from_the_first_batch_and_starts_at_zero():
    net = make_network()
    y = call_jitted(net, X)
    expected = jax.nn.standardize(X @ net.layers[1].kernel[...], 0).max()
    np.testing.assert_allclose(get_real_range(y.grid), [0, expected], rtol=0.02)


@pytest.mark.parametrize("stop_tracking", [nnx.Module.eval, nn.freeze])
def test_eval_and_freeze_change_no_state(stop_tracking):
    net = make_network()
    call_jitted(net, X)
    stop_tracking(net)
    before = copy_state(net)
    for i in range(100):
        call_jitted(net, X * i)
    assert_same_state(net, before)


def test_ranges_and_statistics_freeze_independently_and_train_does_not_unfreeze():
    net = make_network()
    call_jitted(net, X)
    nn.freeze(net)
    net.train()
    nn.unfreeze(net, ranges=False)
    call_jitted(net, X)
    assert (net.layers[1].range.count[...], net.layers[1].norm.count[...]) == (1, 2)


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("bad_value", [np.nan, np.inf])
def test_non_finite_batch_leaves_ranges_and_weights_finite(bad_value, is_first):
    net, bad_batch = make_network(), X.copy()
    nn.learn_steps(net)
    bad_batch[3] = bad_value
    for x in [bad_batch, X] if is_first else [X, bad_batch]:
        run_sgd_step(net, x, 0.0)
    assert all(np.isfinite(leaf).all() for leaf in copy_state(net))
    np.testing.assert_allclose(net.layers[0].range.bounds[...], [X.min(), X.max()], rtol=0.05)


def test_float_warm_up_does_not_round_and_skips_non_finite_batches():
    net = make_network()
    nn.use_floats(net)
    expected = jax.nn.relu(jax.nn.standardize(X @ net.layers[1].kernel[...], 0))
    assert_close(call_jitted(net, X).dequantize(), expected, 1e-4)
    before = copy_state(net)
    call_jitted(net, np.where(X > 2, np.nan, X))
    assert_same_state(net, before)
    net.eval()
    with pytest.raises(hj.HeliajaxError, match="float warm-up"):
        hj.convert(net, X)
    nn.use_integers(net)
    assert_exported_exactly(net, X)


@pytest.mark.parametrize("value", [0, 5, -1e-30])
def test_constant_input_gets_a_usable_scale(value):
    net, x = make_network(), np.full_like(X, value)
    assert np.isfinite(run_sgd_step(net, x))
    model = assert_exported_exactly(net, x)
    np.testing.assert_allclose(model.inputs[0].dequantize(model.inputs[0].quantize(x)), x, rtol=0.01, atol=1e-9)


def test_fixed_grid_is_exported_unchanged():
    net = make_network(range=hj.Grid.of(0.0123456, 7))
    call_jitted(net, X)
    tensor = assert_exported_exactly(net, X).inputs[0]
    assert (tensor.scale, tensor.zero_point) == (np.float32(0.0123456), 7)


def test_reestimate_measures_all_batches_and_preserves_the_modes():
    net = make_network()
    call_jitted(net, 100 * X)
    nn.freeze(net)
    batches, kernel = [X - 1, X + 2, X / 2], np.asarray(net.layers[1].kernel[...])
    nn.reestimate(net, iter(batches))
    x, layer = np.concatenate(batches), net.layers[1]
    assert_close(layer.norm.mean[...], (x @ kernel).mean(0))
    assert_close(layer.norm.var[...], (x @ kernel).var(0))
    np.testing.assert_array_equal(net.layers[0].range.bounds[...], [x.min(), x.max()])
    np.testing.assert_allclose(layer.range.bounds[1], jax.nn.standardize(x @ kernel, 0).max(), rtol=0.03)
    assert (layer.range.frozen, layer.range.use_running_average, layer.range.momentum) == (True, False, 0.9)

    mean = np.asarray(layer.norm.mean[...])
    nn.calibrate(net, X)
    np.testing.assert_array_equal(net.layers[0].range.bounds[...], [X.min(), X.max()])
    np.testing.assert_array_equal(layer.norm.mean[...], mean)


@pytest.mark.parametrize(
    ("batches", "message"),
    [([], "no batches"), ([X, X * np.nan], "batch 1 holds NaN"), ([X[:0]], "batch 0"), ([X[:, :5]], "must be 6 long")],
)
def test_failed_calibration_leaves_the_module_unchanged(batches, message):
    net = make_network()
    before = copy_state(net)
    with pytest.raises(hj.HeliajaxError, match=message):
        nn.calibrate(net, batches)
    assert_same_state(net, before)


@pytest.mark.parametrize("per_channel", [True, False])
def test_four_bit_clipping_comes_within_a_few_percent_of_the_least_error(per_channel):
    weights = np.random.default_rng(0).laplace(size=(3, 400)).astype(np.float32) * np.float32([[1], [2], [0.5]])
    quantized = quantize_weights(weights, hj.Grid.of(0.5), None, bits=4, axis=0, per_channel=per_channel)
    rows = weights if per_channel else weights.reshape(1, -1)
    scales = np.linspace(0.05, 1, 200)[:, None, None] * abs(rows).max(1, keepdims=True) / 7
    errors = np.square(rows - np.round(rows / scales).clip(-7, 7) * scales).sum(2)
    actual_error = np.square(weights - quantized.values).sum()
    assert abs(quantized.codes).max() == 7
    assert actual_error < 1.03 * errors.min(0).sum()
    assert actual_error < 0.9 * errors[-1].sum()


def test_learned_scale_gets_the_gradient_of_learned_step_size_quantization():
    layer = nn.Quantize(range=nn.Range(learned=True))
    layer.range.stretch[...] = jnp.float32(-0.5)
    gradients = nnx.jit(nnx.grad(lambda layer: layer(X).dequantize().sum()))(layer)
    gradient = gradients["range"]["stretch"][...]
    grid = layer.range.grid(8)
    np.testing.assert_allclose(get_real_range(grid), np.exp(-0.5) * np.float32([X.min(), X.max()]), rtol=0.02)
    scaled = X / float(grid.scale)
    low, high = -128 - int(grid.zero_point), 127 - int(grid.zero_point)
    rounded = np.round(scaled)
    expected = np.where(rounded == rounded.clip(low, high), rounded - scaled, rounded.clip(low, high))
    np.testing.assert_allclose(gradient, expected.sum() * grid.scale, rtol=1e-3)


@pytest.mark.parametrize("batch_norm", [False, True])
def test_learned_scales_train_and_are_exported_exactly(batch_norm):
    options = {"batch_norm": batch_norm, "weight_bits": 4, "rngs": nnx.Rngs(0)}
    net = nnx.Sequential(nn.Quantize(), nn.Conv(6, 4, 1, **options), nn.Linear(4, 3, **options))
    x = X.reshape(8, 4, 6)
    nn.learn_steps(net)
    losses = [run_sgd_step(net, x) for _ in range(30)]
    assert losses[-1] < 0.9 * losses[0]
    for layer in net.layers[1:]:
        assert np.all(layer.stretch[...]) and layer.range.stretch[...]
    assert_exported_exactly(net, x)


def test_widths_mix_in_one_network_and_four_bit_weights_are_stored_packed():
    rngs = nnx.Rngs(0)
    net = nnx.Sequential(
        nn.Quantize(bits=16),
        nn.Linear(6, 40, use_bias=False, rngs=rngs),
        nn.Requantize(bits=8),
        nn.Linear(40, 40, weight_bits=4, rngs=rngs),
        nn.Requantize(bits=16),
    )
    call_jitted(net, X)
    model = assert_exported_exactly(net, X)
    assert [(t.dtype, t.grid.bits) for t in model.graph.tensors if t.constant] == [
        (np.int8, 8),
        (np.int64, 64),
        (np.int8, 4),
        (np.int32, 32),
    ]
    codes = next(t.data for t in model.graph.tensors if t.grid.bits == 4).ravel().view(np.uint8)
    assert (codes[::2] & 15 | codes[1::2] << 4).tobytes() in model.to_bytes()
    float32_model = hj.load(model.to_bytes(), target=hj.Target(multipliers="float32"))
    inputs = model.inputs[0].quantize(X)
    np.testing.assert_array_equal(float32_model(inputs), model(inputs))


def test_branches_whose_ranges_differ_fifty_times_are_joined_on_one_scale():
    gain = nn.Linear(6, 6, kernel_init=lambda *_: 50 * jnp.eye(6), rngs=nnx.Rngs(0))
    net = nnx.Sequential(nn.Quantize(), Composite(lambda x, gain, join: join(x, gain(x)), gain, nn.Concatenate()))
    assert_close(call_jitted(net, X).dequantize(), np.concatenate([X, 50 * X], 1), 0.02)
    graph = assert_exported_exactly(net, X).graph
    assert [node.op for node in graph.nodes] == ["fully_connected", "requantize", "concatenate"]
    assert all(t.grid.same_as(graph.tensors[graph.outputs[0]].grid) for t in graph.get_operands(graph.nodes[-1]))


def test_overflow_widens_fixed_bounds_and_rejects_a_fixed_grid():
    def make_with_range(range):
        return nnx.Sequential(nn.Quantize(range=(-3, 3)), nn.Linear(6, 4, range=range, rngs=nnx.Rngs(0)))

    widened, fixed = make_with_range((-1e-12, 1e-12)), make_with_range(hj.Grid.of(1e-12))
    model = assert_exported_exactly(widened, X)
    real = X @ widened.layers[1].kernel[...]
    np.testing.assert_array_equal(model(model.inputs[0].quantize(X))[real > 0.1], 127)
    fixed.eval()
    for use in (fixed, lambda x: hj.convert(fixed, x)):
        with pytest.raises(hj.HeliajaxError, match="could overflow"):
            use(X)


def make_zeros(bits, *shape):
    return hj.QArray(np.zeros(shape, f"int{bits}"), hj.Grid.of(0.1, 0, bits))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Mean(1)(make_zeros(16, 1, 2**16)), "sums 65536 values.* could overflow"),
        (lambda: nn.MatMul()(make_zeros(8, 1, 40000), make_zeros(8, 40000, 1)), "sums 40000 values"),
        (lambda: nn.Linear(2, 2, weight_bits=4, rngs=nnx.Rngs(0))(make_zeros(16, 1, 2)), r"Requantize\(bits=8\)"),
        (lambda: nn.concatenate([make_zeros(8, 1, 2), make_zeros(16, 1, 2)]), "mix 8 and 16 bits"),
        (lambda: nn.Quantize(range=(1, -1)), "low below high"),
        (lambda: nn.Quantize(bits=16, range=hj.Grid.of(0.1))(X), "grid has 8 bits"),
        (lambda: nn.use_floats(nn.Add()), "no Quantize"),
        (lambda: make_zeros(8, 2) + make_zeros(8, 2), "use heliajax.nn.Add"),
    ],
)
def test_error_names_its_cause(call, message):
    with pytest.raises(hj.HeliajaxError, match=message):
        call()


def test_summary_reports_costs_and_saturation():
    rngs = nnx.Rngs(0)
    net = nnx.Sequential(
        nn.Quantize(range=(-1, 1)),
        nn.Conv(2, 8, 3, 2, activation="relu", weight_bits=4, rngs=rngs),
        nn.Flatten(),
        nn.Linear(48, 5, rngs=rngs),
    )
    x, before = make_normal_data(16, 12, 2), copy_state(net)
    summary = nn.summary(net, x)
    first, conv, head = (row for row in summary.rows if row.op in ("input", "conv_2d", "fully_connected"))
    assert first.saturated == pytest.approx(np.mean(abs(x) > 1), abs=0.01)
    assert (conv.name, conv.weight_bits, conv.macs, conv.weight_bytes) == ("layers.1", 4, 6 * 8 * 6, 24 + 32)
    assert conv.saturated < 0.01
    assert (summary.macs, summary.weight_bytes, head.shape) == (288 + 240, 56 + 240 + 20, (1, 5))
    assert "layers.3" in str(summary)
    assert_same_state(net, before)
