import os
from unittest import mock

import numpy as np
from parameterized import parameterized

from optest import CheckError, gradcheck
from optest.core.dtypes import as_dtype
from tests.backends.helpers import FLOATS, Strict, uniform


def product(x, y):
    return x * y


class TestNumpy(Strict):
    @parameterized.expand(FLOATS)
    def test_both_ways(self, dtype):
        args = uniform(7, 9).astype(as_dtype(dtype)), uniform(7, 9, seed=1).astype(as_dtype(dtype))
        result = gradcheck(product, args, backward=lambda dout, out, x, y: (dout * y, dout * x))
        self.assertEqual((result.status, result.dtype, result.inputs), ("passed", dtype, ("x", "y")))
        with self.assertRaisesRegex(CheckError, r"(?s)product.*\by\b"):
            gradcheck(product, args, backward=lambda dout, out, x, y: (dout * y, dout * y))

    def test_one_array_as_args(self):
        self.assertEqual(
            gradcheck(np.exp, uniform(3, 4), backward=lambda d, out, x: d * out).status, "passed"
        )

    @parameterized.expand(
        [("bare", lambda g: g), ("per_array", lambda g: (g,)), ("each", lambda g: (g, None))]
    )
    def test_argument_that_is_no_array(self, _, wrap):
        backward = lambda dout, out, x, n: wrap(dout * n * x ** (n - 1))
        self.assertEqual(gradcheck(lambda x, n: x**n, (uniform(5), 3), backward=backward).inputs, ("x",))

    def test_backward_gets_the_keywords_that_it_names(self):
        def forward(x, *, scale=3.0, shift=0.0):
            return x * scale + shift

        backward = lambda dout, out, x, *, scale: dout * scale
        for kwargs in ({"shift": 1.0}, {"scale": 5.0}):
            self.assertEqual(gradcheck(forward, uniform(5), kwargs, backward=backward).status, "passed")

    def test_nested_arguments_and_outputs(self):
        def forward(params, xs):
            return {"sum": xs[0] + xs[1], "pair": (params["w"] * xs[0], "label")}

        def backward(dout, out, params, xs):
            return {"w": dout["pair"][0] * xs[0]}, [dout["sum"] + dout["pair"][0] * params["w"], dout["sum"]]

        result = gradcheck(
            forward, ({"w": uniform(4)}, [uniform(4, seed=1), uniform(4, seed=2)]), backward=backward
        )
        self.assertEqual(result.inputs, ("params['w']", "xs[0]", "xs[1]"))
        self.assertEqual(result.outputs, ("out['sum']", "out['pair'][0]"))

    def test_none_claims_that_the_input_has_no_effect(self):
        args, backward = (uniform(5), uniform(5, seed=1)), lambda dout, out, x, y: (dout * y, None)
        with self.assertRaises(CheckError):
            gradcheck(product, args, backward=backward)
        self.assertEqual(gradcheck(product, args, backward=backward, inputs_to_check="x").inputs, ("x",))

    def test_bare_array_where_a_tuple_is_due(self):
        with self.assertRaisesRegex((CheckError, TypeError), "one entry for each of x, y"):
            gradcheck(product, (uniform(5), uniform(5)), backward=lambda dout, out, x, y: dout * y)

    def test_in_place(self):
        x = uniform(5)
        double, backward = lambda x: np.multiply(x, 2, out=x), lambda dout, out, x: 2 * dout
        with self.assertRaises(CheckError):
            gradcheck(double, x, backward=backward)
        gradcheck(double, x, backward=backward, in_place=True)
        np.testing.assert_array_equal(x, uniform(5))

    def test_generator_among_the_arguments(self):
        generator = np.random.default_rng(3)
        mask = lambda x, generator: generator.random(x.shape) < 0.5
        backward = lambda dout, out, x, generator: dout * mask(x, generator)
        gradcheck(lambda x, generator: x * mask(x, generator), (uniform(30), generator), backward=backward)
        self.assertEqual(generator.random(), np.random.default_rng(3).random())

    def test_failure_gives_the_seed(self):
        with (
            mock.patch.dict(os.environ, OPTEST_SEED="17"),
            self.assertRaisesRegex(CheckError, "OPTEST_SEED=17"),
        ):
            gradcheck(np.exp, uniform(5), backward=lambda dout, out, x: dout)

    @parameterized.expand(
        [
            ("no_backward", {"backward": None}, TypeError, "pass backward="),
            ("order", {"order": 3}, ValueError, "order must be 1 or 2"),
            ("second_order", {"order": 2}, ValueError, "needs a framework's autograd"),
            ("input", {"inputs_to_check": "X"}, ValueError, "did you mean 'x'"),
            ("output", {"output_names": "Out"}, ValueError, "did you mean 'out'"),
            ("empty", {"inputs_to_check": []}, ValueError, "is empty"),
            ("integer", {"args": np.arange(3)}, ValueError, "no floating array"),
            (
                "asked_of_integer",
                {"args": np.arange(3), "inputs_to_check": "x"},
                ValueError,
                "has no gradient",
            ),
            ("tolerance", {"atol": -1.0}, ValueError, "atol"),
            ("unpacked", {"kwargs": np.ones(2)}, TypeError, "one tuple of arguments"),
            ("fn", {"fn": 3}, TypeError, "fn must be callable"),
        ]
    )
    def test_bad_input(self, _, changes, kind, message):
        call = {"fn": lambda x: x * 2, "args": uniform(3), "backward": lambda dout, out, x: dout * 2}
        with self.assertRaisesRegex(kind, message):
            gradcheck(**call | changes)
