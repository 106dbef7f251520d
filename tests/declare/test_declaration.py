"""How a test's attributes are read, and how its dtype casts."""

import functools
import unittest

import ml_dtypes
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from parameterized import parameterized, parameterized_class

from optest import OpTest, register_op
from tests.support.cases import FLOATS, Case, square, square_grad, uniform
from tests.support.properties import seeded_examples


@register_op("declaration_swish", inputs=["X"], outputs=["Out"])
def swish(x, *, beta=1.0):
    return x / (1 + np.exp(-beta * x))


@swish.backward
def swish_grad(dout, out, x, *, beta):
    s = 1 / (1 + np.exp(-beta * x))
    return (dout * (s + beta * out * (1 - s))).astype(x.dtype)


def swish_by_tanh(x, *, beta):
    return x * (1 + np.tanh(beta * x / 2)) / 2


class TestExpand(Case):
    def setUp(self):
        self.op_type, self.dtype = "declaration_swish", np.float64
        self.inputs, self.attrs = {"X": np.random.uniform(-3, 3, (11, 17))}, {"beta": 2.0}
        self.reference = swish_by_tanh

    @parameterized.expand(FLOATS)
    def test_reaches_data_made_in_set_up(self, dtype):
        self.dtype = dtype
        for result in (self.check_output(), self.check_grad(["X"], "Out")):
            self.assertEqual((result.dtype, result.dtypes[0], result.status), (dtype, dtype, "passed"))
        self.assertEqual(set(result.dtypes), {dtype, "float64"})
        self.assertEqual(self.inputs["X"].dtype, np.float64)

    @parameterized.expand(
        [
            (np.float32, "float32"),
            (np.dtype(">f4"), "float32"),
            ("f", "float32"),
            ("double", "float64"),
            (float, "float64"),
            ("half", "float16"),
            (ml_dtypes.bfloat16, "bfloat16"),
            (None, "float64"),
            (np.int32, "float64"),
        ]
    )
    def test_spellings(self, spelling, name):
        self.dtype = spelling
        self.assertEqual(self.check_output().dtype, name)


@parameterized_class(("dtype", "shape"), [("float32", (3, 4)), ("bfloat16", (5,))])
class TestParameterizedClass(Case):
    op_type, attrs, reference = "declaration_swish", {"beta": 2.0}, swish_by_tanh

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.inputs = {"X": uniform(*cls.shape)}

    def test_runs_in_the_dtype(self):
        self.assertEqual((self.check_output().dtype, self.check_grad("X", "Out").dtype), (self.dtype,) * 2)


@parameterized_class("dtype", ["float64", "bfloat16"])
class TestParameterizedClassOfBareStrings(Case):
    op_type, attrs, reference = "declaration_swish", {"beta": 2.0}, swish_by_tanh

    def test_the_single_letter_is_reported(self):
        self.inputs = {"X": uniform(4)}
        with self.weak("parameterized_class set dtype to the letter"):
            self.check_output()


def logged(method):
    @functools.wraps(method)
    def wrapper(*args, **kwargs):
        return method(*args, **kwargs)

    return wrapper


class TestReading(Case):
    @parameterized.expand(
        [
            ("function", lambda x: np.exp(x)),
            ("ufunc", np.exp),
            ("static", staticmethod(lambda x: np.exp(x))),
            ("method", lambda self, x: self.base**x),
            ("decorated_method", logged(lambda self, x: self.base**x)),
            ("class_method", classmethod(lambda cls, x: cls.base**x)),
            ("property", property(lambda self: np.exp)),
            ("partial", functools.partial(np.power, np.e)),
        ]
    )
    def test_reference_on_the_class(self, _, reference):
        members = {"op_type": "exp", "inputs": {"X": uniform(4)}, "reference": reference, "base": np.e}
        test = type("Declared", (OpTest,), members)()
        self.assertEqual(test.check_output().compared, ("reference",))
        test.op_type = "tanh"
        with self.fails():
            test.check_output()

    def test_attributes_are_read_at_each_check(self):
        self.op_type, self.inputs, self.reference = swish, {"X": uniform(4)}, swish_by_tanh
        self.check_output()
        self.attrs, self.reference = {"beta": 3.0}, lambda x: swish_by_tanh(x, beta=1.0)
        with self.fails():
            self.check_output()

    def test_a_mixin_after_the_base_class_is_heard(self):
        class Half:
            dtype = "float16"

        class Test(OpTest, Half):
            op_type, inputs = "exp", {"X": uniform(4)}

        self.assertEqual((Test.dtype, Test().check_grad("X", "Out").dtype), ("float16", "float16"))

    def test_the_base_class_leaves_the_tests_names_alone(self):
        for name in ("x", "out", "shape", "axis", "place", "atol", "config", "calc_output", "check_dygraph"):
            self.assertFalse(hasattr(OpTest, name), name)
        self.use_square(2.02)
        self.atol = self.max_relative_error = 1.0
        with self.fails():
            self.check_grad("X", "Out")

    def test_a_check_writes_nothing_to_the_test(self):
        self.use_square()
        before = dict(vars(self)), dict(vars(type(self)))
        self.check_grad("X", "Out")
        self.assertEqual([set(vars(self)), set(vars(type(self)))], [set(names) for names in before])

    def test_the_base_class_has_no_tests(self):
        self.assertEqual(unittest.defaultTestLoader.loadTestsFromTestCase(OpTest).countTestCases(), 0)


class TestCasting(Case):
    def handed(self, dtype, exact=(), **inputs):
        """The dtypes in which forward first gets the inputs."""
        calls = []

        def forward(*arrays):
            calls.append([array.dtype.name for array in arrays])
            return np.ones(1)

        self.use(forward, inputs=list(inputs), exact=exact)
        # Reversed, since the op's order counts and not the dict's.
        self.dtype, self.inputs, self.outputs = dtype, dict(reversed(inputs.items())), {"Out": np.ones(1)}
        self.check_output()
        return calls[0]

    def test_inputs_that_share_the_first_ones_dtype_follow(self):
        found = self.handed("float16", I=np.arange(3), X=uniform(3), W=uniform(3, dtype="f4"), Y=uniform(3))
        self.assertEqual(found, ["int64", "float16", "float32", "float16"])

    def test_mixed_precision_stays_as_declared(self):
        found = self.handed("float16", X=uniform(3, dtype="f2"), W=uniform(3, dtype="f4"), Y=uniform(3))
        self.assertEqual(found, ["float16", "float32", "float64"])

    def test_exact_slots_are_never_cast(self):
        found = self.handed("bfloat16", exact=["Label"], Label=np.array([1001.0]), X=uniform(3))
        self.assertEqual(found, ["float64", "bfloat16"])

    def test_only_a_floating_dtype_casts(self):
        self.assertEqual(self.handed("int32", X=uniform(3), I=np.arange(3)), ["float64", "int64"])
        self.assertEqual(self.handed("float32", I=np.arange(3), B=np.ones(3, bool)), ["int64", "bool"])

    def test_python_numbers_follow_the_arrays(self):
        found = self.handed(None, S=2.5, X=uniform(3, dtype="f4"), L=[1.0, 2.0], I=[0, 1])
        self.assertEqual(found, ["float32", "float32", "float32", "int64"])

    def test_complex_stays_complex(self):
        self.assertEqual(self.handed("float32", Z=uniform(3) * 1j), ["complex64"])
        self.assertEqual(self.handed("complex64", Z=uniform(3) * 1j), ["complex64"])

    def test_between_the_16_bit_dtypes(self):
        self.assertEqual(self.handed("bfloat16", X=uniform(3, dtype="float16")), ["bfloat16"])
        self.assertEqual(self.handed("float16", X=uniform(3, dtype="bfloat16")), ["float16"])

    @parameterized.expand([("array", np.array([1.0, 7e4])), ("zero_dim", np.array(7e4)), ("number", 7e4)])
    def test_overflow_is_an_error(self, _, x):
        with self.assertRaisesRegex(ValueError, "'X' overflows when cast to float16: it holds 70000"):
            self.handed("float16", X=x)

    def test_infinity_is_no_overflow(self):
        self.assertEqual(self.handed("float16", X=np.array([1.0, -np.inf])), ["float16"])


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


class TestArrayForms(Case):
    @parameterized.expand(
        [
            ("list", np.ndarray.tolist),
            ("scalar", lambda x: float(x[0, 0])),
            ("numpy_scalar", lambda x: np.float32(x[0, 0])),
            ("read_only", read_only),
            ("strided", lambda x: x[::-1, ::2].T),
            ("broadcast", lambda x: np.broadcast_to(x[0], (3, 5))),
            ("big_endian", lambda x: x.astype(">f4")),
        ]
    )
    def test_accepted(self, _, form):
        op = self.use_square()
        x = form(uniform(4, 5))
        self.inputs, self.outputs = {"X": x}, {"Out": np.square(x)}
        self.check_output()
        self.check_grad("X", "Out")
        op.backward(square_grad(2.1))
        with self.fails():
            self.check_grad("X", "Out")

    def test_the_users_arrays_never_change(self):
        self.use(lambda x: np.multiply(x, x, out=x), square_grad())
        x = uniform(4, 5)
        self.inputs, before = {"X": x}, x.copy()
        with self.fails("forward modified its argument X"):
            self.check_grad("X", "Out")
        np.testing.assert_array_equal(x, before)
        self.assertTrue(x.flags.writeable)

    def test_one_array_in_two_slots_is_two_inputs(self):
        self.use(lambda x, y: x * y, lambda dout, out, x, y: (dout * y, dout * x), ["X", "Y"])
        self.inputs = dict.fromkeys("XY", uniform(4))
        self.assertEqual(self.check_grad(["X", "Y"], "Out").status, "passed")


class TestAnyShape(unittest.TestCase):
    @seeded_examples(25)
    @given(array_shapes(min_dims=0, max_dims=4, max_side=4), st.sampled_from(FLOATS))
    def test_both_verdicts(self, shape, dtype):
        test = Case()
        op = test.use(square, square_grad())
        test.dtype, test.inputs = dtype, {"X": np.random.default_rng(0).uniform(0.5, 2, shape)}
        test.outputs = {"Out": np.square(test.inputs["X"])}
        self.assertEqual([test.check_output().status, test.check_grad("X", "Out").status], ["passed"] * 2)
        op.backward(square_grad(2.5))
        with test.fails():
            test.check_grad("X", "Out")
        test.outputs = {"Out": 1.1 * test.outputs["Out"]}
        with test.fails():
            test.check_output()
