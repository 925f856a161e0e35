"""One test for each undocumented detail of JAX, XLA and Flax that heliajax relies on."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.extend import core

from heliajax.quant import jax_internals

X = np.ones(3, np.float32)


def trace_equation(function, *arguments):
    return jax.make_jaxpr(function)(*arguments).eqns[-1]


def make_custom_jvp(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvps(lambda tangent, result, x: tangent)
    return wrapped


def make_custom_vjp(function):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda x: (function(x), None), lambda residual, cotangent: (cotangent,))
    return wrapped


def test_xla_runs_a_pass_named_as_the_parallel_task_pass(tmp_path):
    options = {"xla_dump_to": str(tmp_path), "xla_dump_hlo_pass_re": ".*"}
    # A dump directory is not part of the compilation cache's key, so the program must be new.
    constant = np.frombuffer(str(tmp_path).encode(), np.uint8).astype(np.float32)
    x = jax.device_put(np.ones((2**16, len(constant)), np.float32), jax.devices("cpu")[0])
    jax.jit(lambda x: jnp.sin(x) * constant, compiler_options=options).lower(x).compile()
    assert list(tmp_path.glob(f"*{jax_internals.CPU_PARALLEL_TASK_PASS}*"))


def test_eval_and_train_set_the_eval_mode_attribute():
    module = nnx.Module()
    setattr(module, jax_internals.EVAL_MODE_ATTRIBUTE, False)
    module.eval()
    assert getattr(module, jax_internals.EVAL_MODE_ATTRIBUTE) is True
    module.train()
    assert getattr(module, jax_internals.EVAL_MODE_ATTRIBUTE) is False


@pytest.mark.parametrize("enabled", [False, True])
def test_is_x64_enabled_follows_the_scope(enabled):
    with jax.enable_x64(enabled):
        assert jax_internals.is_x64_enabled() is enabled


def test_vmap_calls_the_registered_batching_rule():
    primitive = core.Primitive("test_batching")
    jax_internals.register_batching_rule(primitive, lambda operands, axes, factor: (operands[0] * factor, axes[0]))
    np.testing.assert_array_equal(jax.vmap(lambda x: primitive.bind(x, factor=2))(X), [2, 2, 2])


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, make_custom_jvp, make_custom_vjp])
def test_get_called_jaxpr_returns_the_body_of_a_call(wrap):
    body = jax_internals.get_called_jaxpr(trace_equation(wrap(lambda x: jax.lax.sin(x)), X))
    assert [equation.primitive.name for equation in body.eqns] == ["sin"]
    assert list(body.consts) == []
    assert jax_internals.get_called_jaxpr(body.eqns[0]) is None


def test_image_resize_is_one_call_of_the_named_function():
    equation = trace_equation(lambda x: jax.image.resize(x, (6,), "bilinear"), X)
    assert jax_internals.get_primitive_name(equation.primitive, equation.params) == jax_internals.RESIZE_FUNCTION_NAME


def test_literal_has_its_declared_dtype():
    value = jax_internals.get_literal_value(trace_equation(lambda x: x * 2.5, X).invars[1])
    assert (value.dtype, value) == (np.float32, 2.5)


def test_equation_records_its_name_scope_and_source_line():
    def function(x):
        with jax.named_scope("outer"), jax.named_scope("inner"):
            return jax.lax.sin(x)

    equation = trace_equation(function, X)
    assert jax_internals.get_name_scope(equation) == "outer/inner"
    assert (__file__, inspect.getsourcelines(function)[1] + 2) in jax_internals.iterate_source_lines(equation)


def test_parse_scan_counts_constants_and_carries():
    def function(weight, xs):
        def step(carry, x):
            return (carry[1] * weight, carry[0] + x), x + 1

        return jax.lax.scan(step, (weight, -weight), xs, reverse=True)

    scan = jax_internals.parse_scan(trace_equation(function, X, np.ones((5, 3), np.float32)))
    assert scan[1:] == (5, True, 1, 2)
    assert jax_internals.parse_scan(trace_equation(jax.lax.sin, X)) is None


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit])
def test_hash_jaxpr_depends_on_constants_and_primitives_only(wrap):
    def compute_hash(operation, constant):
        return jax_internals.hash_jaxpr(jax.make_jaxpr(wrap(lambda x: operation(x, constant)))(X))

    assert compute_hash(jax.lax.add, X) == compute_hash(jax.lax.add, X.copy())
    assert compute_hash(jax.lax.add, X) != compute_hash(jax.lax.add, 2 * X)
    assert compute_hash(jax.lax.add, X) != compute_hash(jax.lax.mul, X)
    assert compute_hash(jax.lax.add, 1.0) != compute_hash(jax.lax.add, 2.0)
