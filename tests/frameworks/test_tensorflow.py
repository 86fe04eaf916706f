"""`tex.tensorflow`: operators in eager code, in graphs and in Keras."""

import pickle

import numpy as np
import pytest

import tex
from tests.frameworks.test_torch import DEFINITIONS, PRODUCT, built, halved, looked_up, product  # noqa: F401
from tests.support.running import numbers, refused
from tex import te, topi, tune

pytestmark = pytest.mark.frameworks


@pytest.fixture
def tf():
    import tensorflow

    return tensorflow


def agree(tf, ours, theirs, *arrays):
    """In their results and their gradients."""

    def results(function):
        tensors = [tf.constant(x) for x in arrays]
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            y = function(*tensors)
        return y, *tape.gradient(y, tensors, tf.constant(numbers(*y.shape)))

    for got, want in zip(results(ours), results(theirs), strict=True):
        np.testing.assert_allclose(got, tf.convert_to_tensor(want), rtol=1e-5, strict=True)


@pytest.mark.parametrize("kind", DEFINITIONS)
def test_every_definition_runs_eagerly_and_in_a_graph(tf, kind):
    op = tex.tensorflow.op(*DEFINITIONS[kind]())
    for function in op, tf.function(pickle.loads(pickle.dumps(op))):
        agree(tf, function, tf.matmul, numbers(3, 4), numbers(4, 5))


@pytest.mark.parametrize("in_graph", [False, True])
def test_only_the_gradients_that_are_needed_are_built(tf, built, in_graph):  # noqa: F811
    op, a, b = tex.tensorflow.op(product), tf.constant(numbers(3, 4)), tf.Variable(numbers(4, 5))

    def step():
        with tf.GradientTape() as tape:
            y = op(a, b)
        return y, tape.gradient(y, b)

    np.testing.assert_array_equal((tf.function(step) if in_graph else step)()[1], a.numpy().T @ np.ones((3, 5)))
    assert sorted(x.name for f in built for x in f.outputs) == ["b.grad", "out"]


def test_gradients_share_one_kernel_for_all_sizes(tf, built):  # noqa: F811
    op, w = tex.tensorflow.op(lambda x, w: topi.tanh(topi.matmul(x, w))), tf.Variable(numbers(4, 5) / 8)
    for rows in (3, 4, 5, 6):
        x = tf.Variable(numbers(rows, 4))
        with tf.GradientTape(persistent=True) as tape:
            got, want = op(x, w), tf.tanh(x @ w)
        for ours, theirs in zip(tape.gradient(got, [x, w]), tape.gradient(want, [x, w]), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert len(built) == 4  # forward and backward, for the first size and for the others


@pytest.mark.parametrize(
    ("definition", "theirs", "shape"),
    [
        (lambda: PRODUCT, lambda a, b: a @ b, [None, 5]),
        (lambda: halved, lambda a, b: (a @ b)[::2], [None, 5]),
        (DEFINITIONS["schedule"], lambda a, b: a @ b, [None, 5]),
        (lambda: lambda a, b: product(a, b) * int(a.shape[0]), lambda a, b: a @ b * len(a), [None, None]),
    ],
    ids=["text", "formula", "schedule", "needs numbers"],
)
def test_unknown_batch_sizes(tf, definition, theirs, shape):
    op = tex.tensorflow.op(definition())
    function = tf.function(lambda a, b: op(a, b), input_signature=[tf.TensorSpec([None, 4]), tf.TensorSpec([4, 5])])
    assert function.get_concrete_function().output_shapes == shape
    for rows in 3, 7, 0:
        agree(tf, function, theirs, numbers(rows, 4), numbers(4, 5))


def test_unknown_sizes_that_must_equal_others(tf):
    def shape(definition, *shapes):
        op = tex.tensorflow.op(definition)
        return tf.function(op).get_concrete_function(*map(tf.TensorSpec, shapes)).output_shapes

    assert shape(topi.add, [None, 4], [None, 4]) == [None, 4]
    assert shape(PRODUCT, [None, None], [4, 5]) == [None, 5]


@pytest.mark.parametrize("in_graph", [False, True])
def test_several_outputs_integers_and_a_second_derivative(tf, in_graph):
    op, table, picks = tex.tensorflow.op(looked_up), tf.Variable(numbers(4, 3, dtype="float64")), np.array([2, 0, 2])

    def step():
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                squares, best, _ = op(table, picks)
            slopes = inner.gradient(squares, table)
        return best, slopes, outer.gradient(slopes, table)

    best, slopes, bends = (tf.function(step) if in_graph else step)()
    counts = np.array([[1], [0], [2], [0]])
    np.testing.assert_array_equal(best, table.numpy()[picks].argmax(1))
    np.testing.assert_array_equal(slopes, 2 * counts * table.numpy())
    np.testing.assert_array_equal(bends, 2 * counts * np.ones((4, 3)))


@pytest.mark.parametrize("dtype", ["bfloat16", "int64", "bool"])
def test_dtypes_scalars_and_empty_tensors(tf, dtype):
    op = tex.tensorflow.op(lambda x: x)
    for x in tf.cast(tf.constant([0, 1, 2]), dtype), tf.cast(1, dtype), tf.zeros((0, 2), dtype):
        for y in op(x), tf.function(op)(x):
            np.testing.assert_array_equal(y.numpy(), x.numpy(), strict=True)


def test_an_operator_without_a_gradient_runs_forward(tf):
    op, x = tex.tensorflow.op("x[at[I]] =. x[I] * 2"), tf.Variable([1.0, 2, 3])
    for function, error in (op, tex.TexError), (tf.function(op), tf.errors.OpError):
        with tf.GradientTape() as tape:
            y = function(x, tf.constant([2, 0, 1]))
        assert y.numpy().tolist() == [4, 6, 2]
        with pytest.raises(error, match="x has no gradient"):
            tape.gradient(y, x)


def cubic(x, y):
    return x * x * y, y + 1


@pytest.mark.parametrize("place", ["eager", "in a graph", "around a graph"])
def test_forward_mode_and_second_derivatives(tf, place):
    x, y, u, v = map(tf.constant, numbers(4, 3))

    def derivatives(function):
        function = tf.function(function, autograph=False) if place == "around a graph" else function
        with tf.autodiff.ForwardAccumulator([x, y], [u, v]) as forward, tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                results = [*function(x, y), function(x, x)[0]]
            slopes = inner.gradient(results[0], x)
        return [*forward.jvp([*results, slopes]), outer.gradient(slopes, x)]

    op = tex.tensorflow.op(cubic)
    ours = tf.function(lambda: derivatives(op), autograph=False)() if place == "in a graph" else derivatives(op)
    np.testing.assert_allclose(ours, derivatives(cubic), rtol=1e-5)


def test_captured_values_are_followed_and_a_graph_keeps_those_of_its_trace(tf):
    tau, x = tf.Variable(1.0), tf.Variable([6.0, 6.0])
    op = tex.tensorflow.op(lambda x: x / float(tau))
    with tf.GradientTape(persistent=True) as tape:
        results = [(tau.assign(value), op(x))[1] for value in (2.0, 4.0)]
    assert [(y[0], tape.gradient(y, x)[0]) for y in results] == [(3, 0.5), (1.5, 0.25)]

    factors = [2.0]
    scale = tex.tensorflow.op(lambda x: x * factors[0])
    traced = tf.function(scale, input_signature=[tf.TensorSpec([None])])
    assert traced(x)[0] == 12
    factors[0] = 3.0
    assert (scale(x)[0], traced(x)[0], tf.function(scale)(x)[0]) == (18, 12, 18)
    with pytest.raises(tf.errors.OpError, match="has changed since this call was recorded"):
        traced(x[:1])


def test_a_keras_model_learns(tf):
    op, keras = tex.tensorflow.op(product), tf.keras

    class Product(keras.layers.Layer):
        def build(self, shape):
            self.weight = self.add_weight((shape[-1], 5), "zeros")

        def call(self, x):
            return op(x, self.weight)

    scaled = keras.layers.Lambda(tex.tensorflow.op(lambda x, by: x * by), arguments={"by": 0.5})
    model, x = keras.Sequential([keras.Input((4,)), Product(), scaled]), numbers(14, 4)
    assert model.output_shape == (None, 5)
    model.compile(keras.optimizers.SGD(0.3), "mse")
    losses = model.fit(x, x @ numbers(4, 5), batch_size=7, epochs=15, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 10


def test_refusals(tf):
    op, a = tex.tensorflow.op(lambda x: te.compute(x.shape, x)), tf.ones((3, 4))
    with refused("bad-argument", "no dtype string"):
        op(tf.constant("text"))
    with refused("not-supported", "not a SparseTensor"):
        op(tf.sparse.from_dense(a))
    with refused("argument-mismatch", "none of TensorFlow's tensors"):
        op([1.0, 2.0])
    with refused("bad-argument", "number of dimensions is unknown"):
        tf.function(op, autograph=False).get_concrete_function(tf.TensorSpec(None))
    with refused("bad-argument", "must be a dict or a list"):
        tex.tensorflow.make_op(PRODUCT, a)
    with refused("bad-argument", "unknown sizes cannot be tuned"):
        tf.function(lambda x: op.tune(1, x), autograph=False).get_concrete_function(tf.TensorSpec([None]))


def test_make_op_in_its_spellings(tf):
    from tex.tensorflow import make_op

    text, a, b = "output0[I, J] +=! input0[I, K] * input1[K, J]", numbers(3, 4), numbers(4, 5)
    agree(tf, lambda a, b: make_op(text, [a, b], server_addr="localhost:8880"), tf.matmul, a, b)
    agree(tf, tf.function(lambda a, b: make_op(text, [a, b]).emit()), tf.matmul, a, b)
    y, z = make_op("z[I] +=! x[I, K]; y[I] = z[I] * 2", {"x": a}, extra_outputs=["z"]).emit()
    np.testing.assert_array_equal([y, z], [a.sum(1) * 2, a.sum(1)])

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x, w = tf.compat.v1.placeholder("float32", (3, 4)), tf.compat.v1.get_variable("w", initializer=b)
        out = make_op(ir=PRODUCT, feed_dict={"a": x, "b": w}).tune(step=1, use_cache=True, timeout=600).emit()
        session.run(w.initializer)
        got, (grad,) = session.run([out, tf.gradients(out, w)], {x: a})
    np.testing.assert_array_equal(got, a @ b)
    np.testing.assert_array_equal(grad, a.T @ np.ones((3, 5)))
    assert len(tune.read_records(tune.committed.records_file())) == 1


def test_check_and_explain(tf):
    op = tex.tensorflow.op("out[I] +=! x[I, K] * w[K]")
    x, w = tf.random.normal((3, 4), dtype=tf.bfloat16), tf.Variable(tf.random.normal((4,), dtype=tf.bfloat16))
    assert [y.name for y in op.check(x, w).agreements] == ["out", "the gradient of w"]
    assert "gradients=['w']" in op.explain(x, w).backward.script
