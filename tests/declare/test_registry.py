"""Registering ops, and the convention in which their kernels are called."""

import ctypes
import functools
from unittest import mock

import numpy as np
from parameterized import parameterized

from optest import Op, get_op, list_ops, register_op
from optest.declare import registry
from tests.support.cases import FLOATS, Case, square, square_grad, uniform


class TestTable(Case):
    def setUp(self):
        patch = mock.patch.dict(registry._user_ops)
        patch.start()
        self.addCleanup(patch.stop)

    def test_gives_a_callable_op(self):
        @register_op("table_scale", inputs=["X"])
        def scale(x, *, by=2.0):
            """Scales."""
            return x * by

        self.assertIsInstance(scale, Op)
        self.assertEqual((scale(3.0), scale(3.0, by=3.0), scale.__doc__), (6.0, 9.0, "Scales."))
        self.assertIs(get_op("table_scale"), scale)
        self.assertIn("table_scale", list_ops())
        self.assertEqual(list_ops(), sorted(set(list_ops())))

    def test_a_name_is_registered_once(self):
        first = register_op("table_twice", ["X"])(square)
        with self.assertRaisesRegex(ValueError, "already registered; pass replace=True"):
            register_op("table_twice", ["X"])(square)
        self.assertIs(get_op("table_twice"), first)
        second = register_op("table_twice", ["X"], replace=True)(square)
        self.assertIs(get_op("table_twice"), second)

    def test_a_users_op_shadows_a_built_in(self):
        built_in = get_op("softmax")
        mine = register_op("softmax", ["X"])(square)
        self.assertIs(get_op("softmax"), mine)
        self.assertEqual(list_ops().count("softmax"), 1)
        np.testing.assert_allclose(built_in(np.zeros(4)), 0.25)
        with self.assertRaisesRegex(ValueError, "already registered"):
            register_op("softmax", ["X"])(square)

    def test_built_ins_keep_using_the_original(self):
        for name in ("exp", "softmax", "reduce_max", "reduce_sum", "log"):
            register_op(name, ["X"])(lambda x, **attrs: x * 0)
        self.op_type, self.inputs = "log_softmax", {"X": uniform(3, 4)}
        self.reference = lambda x: x - np.log(np.exp(x).sum(-1, keepdims=True))
        self.assertEqual(self.check_output().status, "passed")

    @parameterized.expand(
        [
            ("no_parentheses", (square, ["X"]), {}, TypeError, "name must be a string"),
            ("no_input", ("f", []), {}, ValueError, "at least one slot"),
            ("slot_twice", ("f", ["X", "X?"]), {}, ValueError, "only once"),
            ("unordered", ("f", {"X", "Y"}), {}, TypeError, "in order"),
            ("bad_slot", ("f", ["X?[]"]), {}, ValueError, "must be a name"),
            ("exact", ("f", ["X", "Label"]), {"exact": ["label"]}, ValueError, "did you mean 'Label'"),
            ("alias", ("f", ["X"]), {"aliases": {"Y": "out"}}, ValueError, "did you mean 'Out'"),
            ("dtype", ("f", ["X"]), {"dtypes": ["flaot32"]}, ValueError, "did you mean 'float32'"),
            ("no_dtype", ("f", ["X"]), {"dtypes": []}, ValueError, "dtypes is empty"),
            ("keyword", ("f",), {"input": ["X"]}, TypeError, "did you mean 'inputs'"),
        ]
    )
    def test_bad_registration(self, _, args, kwargs, error, pattern):
        with self.assertRaisesRegex(error, pattern):
            register_op(*args, **kwargs)(square)
        self.assertNotIn("f", list_ops())

    def test_kernels_must_be_callable(self):
        with self.assertRaisesRegex(TypeError, "forward must be callable"):
            register_op("f", ["X"])(3)
        with self.assertRaisesRegex(TypeError, "backward must be callable"):
            register_op("f", ["X"])(square).backward(None)

    def test_unknown_op(self):
        with self.assertRaisesRegex(ValueError, "unknown op 'softmx'; did you mean 'softmax'"):
            get_op("softmx")


class Cube:
    def __call__(self, x, *, gain=1.0):
        return gain * x**3


def cube(x, gain=1.0):
    return gain * x**3


class TestAnyCallable(Case):
    @parameterized.expand(
        [
            ("lambda", lambda x, *, gain=1.0: gain * x**3),
            ("plain_default", cube),
            ("wrapper", lambda *args, **kwargs: cube(*args, **kwargs)),
            ("wraps", functools.wraps(cube)(lambda *args, **kwargs: cube(*args, **kwargs))),
            ("partial", functools.partial(cube, gain=5.0)),
            ("object", Cube()),
            ("bound_method", Cube().__call__),
        ]
    )
    def test_with_an_attr(self, _, forward):
        op = self.use(forward, lambda dout, out, x, *, gain: dout * gain * 3 * x**2)
        self.inputs, self.attrs = {"X": uniform(3, 4)}, {"gain": 1.5}
        self.reference = lambda x: 1.5 * x * x * x
        self.check_output()
        self.check_grad(["X"], "Out")
        op.backward(lambda dout, out, x: dout * 3 * x**2)
        with self.fails("gradient of X"):
            self.check_grad(["X"], "Out")

    def test_ufunc(self):
        self.use(np.sin, lambda *args: args[0] * np.cos(args[2]))
        self.inputs = {"X": uniform(3, 4)}
        self.assertEqual(self.check_grad("X", "Out").status, "passed")

    def test_ctypes_function(self):
        self.use(ctypes.CFUNCTYPE(ctypes.py_object, ctypes.py_object)(square), square_grad())
        self.inputs = {"X": uniform(3, 4)}
        self.assertEqual(self.check_grad("X", "Out").status, "passed")

    def test_an_op_under_a_second_name(self):
        self.use(get_op("softmax"))
        self.inputs, self.attrs, self.reference = {"X": uniform(3, 4)}, {"axis": 0}, get_op("softmax")
        self.assertEqual(self.check_output().compared, ("reference",))


class TestConvention(Case):
    def test_backward_gets_forwards_defaults_and_only_the_attrs_it_names(self):
        seen = set()

        def backward(dout, out, x, *, gain=99.0):
            seen.add(gain)
            return dout * gain

        self.use(lambda x, *, gain=3.0, shift=1.0: gain * x + shift, backward)
        self.inputs, self.attrs = {"X": uniform(5)}, {"shift": 2.0, "gain": None}
        self.check_grad("X", "Out")
        self.assertEqual(seen, {3.0})

    @parameterized.expand([("marked", "Bias?", False), ("by_default", "Bias", True)])
    def test_an_absent_optional_input_is_none(self, _, slot, has_default):
        def forward(x, bias):
            return x * x if bias is None else x * x + bias

        def backward(dout, out, x, bias):
            return 2 * x * dout, None if bias is None else dout.sum(0)

        self.use((lambda x, bias=None: forward(x, bias)) if has_default else forward, backward, ["X", slot])
        self.inputs, self.reference = {"X": uniform(3, 4)}, square
        self.check_output()
        self.check_grad(["X"], "Out")
        with self.assertRaisesRegex(ValueError, "'Bias' is in inputs_to_check, but the test does not give"):
            self.check_grad(["Bias"], "Out")
        self.inputs["Bias"] = uniform(4)
        self.assertEqual(self.check_grad(["X", "Bias"], "Out").inputs, ("X", "Bias"))

    @parameterized.expand(["X[]", "X"])
    def test_list_input(self, slot):
        op = self.use(lambda xs: xs[0] * xs[1], lambda dout, out, xs: [dout * xs[1], dout * xs[0]], [slot])
        a, b = uniform(3, 4), uniform(3, 4)
        self.inputs, self.outputs = {"X": [("x0", a), ("x1", b)]}, {"Out": a * b}
        self.check_output()
        self.assertEqual(self.check_grad(["x1"], "Out").inputs, ("x1",))
        self.assertEqual(self.check_grad("X", "Out").inputs, ("x0", "x1"))
        op.backward(lambda dout, out, xs: [dout * xs[1], dout * xs[1]])
        self.check_grad(["x0"], "Out")
        with self.fails("gradient of x1"):
            self.check_grad(["x0", "x1"], "Out")

    @parameterized.expand(["Out[]", "Out"])
    def test_list_output(self, slot):
        op = self.use(lambda x: np.split(x, 2), lambda dout, out, x: np.concatenate(dout), outputs=[slot])
        x = uniform(4, 3)
        self.inputs, self.outputs = {"X": x}, {"Out": [("top", x[:2]), ("bottom", x[2:])]}
        self.assertEqual(self.check_output().outputs, ("top", "bottom"))
        self.assertEqual(self.check_grad("X", "Out").outputs, ("top", "bottom"))
        op.backward(lambda dout, out, x: np.concatenate([dout[0], 0 * dout[1]]))
        self.check_grad("X", "top")
        with self.fails():
            self.check_grad("X", ["top", "bottom"])
        self.outputs = {"Out": [("top", x[:2]), ("bottom", x[:2])]}
        with self.fails("bottom is wrong"):
            self.check_output()
        self.check_output(no_check_set=["bottom"])

    def test_several_outputs(self):
        def backward(dout, out, x):
            self.assertEqual((type(dout), type(out), len(dout), len(out)), (tuple, tuple, 3, 3))
            return dout[0] * out[1] - dout[1] * out[0]

        op = self.use(lambda x: (np.sin(x), np.cos(x), x.argmax()), backward, outputs=["Sin", "Cos", "At"])
        self.inputs = {"X": uniform(3, 4)}
        self.check_grad("X", ["Sin", "Cos"])
        with self.assertRaisesRegex(TypeError, "'At' has dtype int64"):
            self.check_grad("X", "At")
        op.backward(lambda dout, out, x: dout[0] * out[1])
        self.check_grad("X", "Sin")
        with self.fails():
            self.check_grad("X", ["Sin", "Cos"])

    def test_aliases_and_ignored_attrs(self):
        self.use_square(aliases={"Y": "Out", "Input": "X"}, ignored_attrs=["name"])
        x = uniform(4)
        self.inputs, self.outputs, self.attrs = {"Input": x}, {"Y": x * x}, {"name": "layer"}
        self.check_output()
        self.assertEqual(self.check_grad("Input", "Y").outputs, ("Out",))

    @parameterized.expand([(dtype, shape) for dtype in FLOATS for shape in [(), (1,)]])
    def test_one_element(self, dtype, shape):
        op = self.use_square()
        self.dtype, self.inputs, self.reference = dtype, {"X": uniform(*shape)}, square
        self.check_output()
        self.check_grad("X", "Out")
        op.backward(square_grad(3))
        with self.fails():
            self.check_grad("X", "Out")

    def test_a_gradient_is_never_cast_or_unbroadcast(self):
        self.inputs = {"X": uniform(3, 4, dtype="float32"), "B": uniform(4, dtype="float32")}
        op = self.use(np.add, lambda dout, out, x, b: (dout, dout), ["X", "B"])
        with self.fails(r"shape \(3, 4\), but B has shape \(4,\)"):
            self.check_grad(["B"], "Out")
        op.backward(lambda dout, out, x, b: (dout, dout.sum(0, dtype="float64")))
        with self.fails("dtype float64, but B has dtype float32"):
            self.check_grad(["B"], "Out")

    def test_complex_gradients_are_the_conjugate_ones(self):
        op = self.use(square, lambda dout, out, x: dout * np.conj(2 * x))
        self.inputs = {"X": uniform(6) + 1j * uniform(6)}
        self.check_grad("X", "Out")
        op.backward(lambda dout, out, x: dout * 2 * x)
        with self.fails():
            self.check_grad("X", "Out")


class TestDeclaredDtypes(Case):
    def setUp(self):
        self.seen = set()

        def forward(x, y):
            self.seen |= {x.dtype.name, y.dtype.name}
            return x * y

        def backward(dout, out, x, y):
            self.seen |= {a.dtype.name for a in (dout, out, x, y)}
            return dout * y, dout * x

        self.use(forward, backward, ["X", "Y"], dtypes=["float32"])
        self.inputs, self.reference = {"X": uniform(4, 5), "Y": uniform(4, 5)}, np.multiply

    def test_no_other_is_handed_over(self):
        self.dtype = "float32"
        self.check_output()
        self.assertEqual(self.check_grad(["X", "Y"], "Out").dtypes, ("float32",))
        self.assertEqual(self.seen, {"float32"})

    def test_a_test_in_another_is_an_error(self):
        with self.assertRaisesRegex(ValueError, "takes float32, not float64"):
            self.check_output()
        self.assertEqual(self.seen, set())

    def test_so_is_a_second_input_in_another(self):
        self.inputs["X"] = uniform(4, 5, dtype="float32")
        with self.assertRaisesRegex(ValueError, "takes float32, but Y is float64"):
            self.check_grad(["X"], "Out")
        self.assertEqual(self.seen, set())
