"""A test that is declared wrongly gets a TypeError or ValueError that names the cause."""

import numpy as np
from parameterized import parameterized

from tests.support.cases import Case, square, uniform

X, INDEX = np.linspace(1, 2, 6), np.array([0, 2])


def pick(x, index, *, gain=1.0):
    return gain * x[index]


def pick_grad(dout, out, x, index, *, gain):
    return np.bincount(index, gain * dout, len(x)), None


class TestBadInput(Case):
    def setUp(self):
        self.op = self.use(pick, pick_grad, ["X", "Index"])
        self.inputs, self.outputs = {"X": X, "Index": INDEX}, {"Out": X[INDEX]}

    def test_the_declaration_itself_is_right(self):
        self.assertEqual([self.check_output().status, self.check_grad("X", "Out").status], ["passed"] * 2)

    @parameterized.expand(
        [
            ("op_type", "sofmax", ValueError, "unknown op 'sofmax'; did you mean 'softmax'"),
            ("op_type", None, ValueError, "declares no op_type"),
            ("op_type", square, TypeError, "name must be a string"),
            ("inputs", None, ValueError, "declares no inputs"),
            ("inputs", [X, INDEX], TypeError, "inputs must be a dict"),
            ("inputs", {"X": X}, ValueError, "'Index' of op .* is missing"),
            ("inputs", {"X": X, "index": INDEX}, ValueError, "slot 'index' .* did you mean 'Index'"),
            ("inputs", {"X": "abc", "Index": INDEX}, TypeError, "'X' must hold numbers"),
            ("inputs", {"X": [[1.0], [1.0, 2.0]], "Index": INDEX}, TypeError, "'X' is not an array"),
            ("inputs", {"X": [("a", X), ("a", X)], "Index": INDEX}, ValueError, "named 'a'"),
            ("inputs", {"X": [("Index", X)], "Index": INDEX}, ValueError, "named 'Index'"),
            ("outputs", {"out": X}, ValueError, "slot 'out' .* did you mean 'Out'"),
            ("outputs", {"Out": [("o", X), ("o", X)]}, ValueError, "named 'o'"),
            ("outputs", X, TypeError, "outputs must be a dict"),
            ("attrs", {"gian": 2.0}, ValueError, "attr 'gian' .* did you mean 'gain'"),
            ("attrs", [("gain", 2.0)], TypeError, "attrs must be a dict"),
            ("dtype", "bf16", ValueError, "did you mean 'bfloat16'"),
            ("dtype", "flaot32", ValueError, "did you mean 'float32'"),
            ("dtype", object, ValueError, "unknown dtype"),
            ("reference", X, TypeError, "reference must be a function"),
            ("reference", lambda x, i, *, gian: x, TypeError, "attr 'gian' .* did you mean 'gain'"),
            ("prim_op_type", "composite", ValueError, "did you mean 'comp'"),
        ]
    )
    def test_attribute(self, name, value, error, pattern):
        setattr(self, name, value)
        for check in (self.check_output, lambda: self.check_grad(["X"], "Out")):
            with self.assertRaisesRegex(error, pattern):
                check()

    def test_misspelt_attribute(self):
        self.input = vars(self).pop("inputs")
        with self.assertRaisesRegex(ValueError, r"declares no inputs \(it has 'input'\)"):
            self.check_output()

    @parameterized.expand(
        [
            ("inputs_to_check", [], ValueError, "inputs_to_check is empty"),
            ("inputs_to_check", ["x"], ValueError, "did you mean 'X'"),
            ("inputs_to_check", ["Index"], TypeError, "'Index' has the integer dtype"),
            ("inputs_to_check", [X], TypeError, "must be a name"),
            ("output_names", [], ValueError, "output_names is empty"),
            ("output_names", "Output", ValueError, "did you mean 'Out'"),
            ("no_grad_set", {"X"}, ValueError, "both in inputs_to_check and in no_grad_set"),
            ("no_grad_set", ["Indx"], ValueError, "did you mean 'Index'"),
            ("max_relative_error", -0.1, ValueError, "max_relative_error must be .* non-negative"),
            ("max_relative_error", float("nan"), ValueError, "must be a finite"),
            ("max_relative_error", "0.1", TypeError, "must be a number"),
            ("atol", -1, ValueError, "atol must be"),
            ("numeric_grad_delta", 0, ValueError, "numeric_grad_delta must be .* positive"),
            ("in_place", 0.01, TypeError, "in_place must be True or False"),
            ("exhaustive", "no", TypeError, "exhaustive must be True or False"),
            ("ties", "strcit", ValueError, "did you mean 'strict'"),
            ("max_relative_err", 0.1, TypeError, "did you mean 'max_relative_error'"),
            ("check_dygrah", False, TypeError, "did you mean 'check_dygraph'"),
            ("implementations", ["nmpy"], ValueError, "did you mean 'numpy'"),
            ("implementations", [], ValueError, "implementations is empty"),
            ("user_defined_grads", [X, X], ValueError, "one array for each of X, not 2"),
            ("user_defined_grads", [X[:2]], ValueError, r"has shape \(2,\), but X has shape \(6,\)"),
            ("user_defined_grads", [X * 1j], TypeError, "is complex"),
            ("user_defined_grads", {"Y": X}, ValueError, "must have the keys X"),
            ("user_defined_grad_outputs", [X], ValueError, r"but Out has shape \(2,\)"),
        ]
    )
    def test_check_grad(self, name, value, error, pattern):
        with self.assertRaisesRegex(error, pattern):
            self.check_grad(**{"inputs_to_check": ["X"], "output_names": "Out", name: value})

    @parameterized.expand(
        [
            ("atol", -1e-3, ValueError, "atol must be"),
            ("rtol", float("inf"), ValueError, "rtol must be"),
            ("no_check_set", ["Outs"], ValueError, "did you mean 'Out'"),
            ("equal_nan", ["Out"], TypeError, "equal_nan must be True or False"),
            ("equal_nans", True, TypeError, "did you mean 'equal_nan'"),
        ]
    )
    def test_check_output(self, name, value, error, pattern):
        with self.assertRaisesRegex(error, pattern):
            self.check_output(**{name: value})

    def test_attr_with_no_default(self):
        self.use(lambda x, index, *, gain: gain * x[index], inputs=["X", "Index"])
        with self.assertRaisesRegex(ValueError, "needs the attr 'gain'"):
            self.check_output()

    def test_bare_array_for_a_list_slot(self):
        self.use(np.concatenate, inputs=["X[]"])
        self.inputs = {"X": X}
        with self.assertRaisesRegex(TypeError, "'X' is a list: give it .* not a bare array"):
            self.check_output()

    def test_list_for_a_built_ins_single_slot(self):
        self.op_type, self.inputs, self.outputs = "tanh", {"X": [("x0", X)]}, None
        with self.assertRaisesRegex(TypeError, "'X' of op 'tanh' takes one array"):
            self.check_output()

    def test_no_backward(self):
        self.use(pick, inputs=["X", "Index"])
        self.check_output()
        with self.assertRaisesRegex(ValueError, "has no backward"):
            self.check_grad(["X"], "Out")

    @parameterized.expand(
        [
            ("bare_array", lambda dout, out, x, i: x, r"a bare array, but a tuple .* \(X, Index\)"),
            ("short_tuple", lambda dout, out, x, i: (x,), "a tuple of 1, but a tuple with one entry per"),
            ("nothing", lambda dout, out, x, i: None, "returned None, but a tuple"),
            ("nested", lambda dout, out, x, i: ([x], None), "a list of 1 for X, but one array"),
            ("no_out", lambda dout, x, i: (x, None), r"takes \(dout, x, i\), but .* \(dout, out, X, Index\)"),
            ("attr_in_its_place", lambda dout, x, i, gain: (x, None), r"takes \(dout, x, i, gain\), but"),
            ("unknown_attr", lambda dout, out, x, i, *, gian: (x, None), "did you mean 'gain'"),
        ]
    )
    def test_backward_of_the_wrong_structure(self, _, backward, pattern):
        self.op.backward(backward)
        self.check_output()
        with self.assertRaisesRegex(TypeError, pattern):
            self.check_grad(["X"], "Out")

    def test_tuple_from_the_backward_of_one_input(self):
        self.use(square, lambda dout, out, x: (2 * x * dout, None))
        self.inputs, self.outputs = {"X": uniform(3)}, None
        with self.assertRaisesRegex(TypeError, "a tuple of 2 for X, but one array is due"):
            self.check_grad(["X"], "Out")

    @parameterized.expand(
        [
            ("bare_array", pick, ["Out", "Mask"], r"a bare array, but a tuple of 2 \(Out, Mask\)"),
            ("tuple", lambda x, i: (x, i), ["Out"], "a tuple of 2, but one array"),
            ("list", lambda x, i: [x[i]], ["Out"], "Out is a list in forward, but one array in outputs"),
            ("too_few_parameters", square, ["Out"], r"takes \(x\), but it is called with \(X, Index\)"),
        ]
    )
    def test_forward_of_the_wrong_structure(self, _, forward, outputs, pattern):
        self.use(forward, inputs=["X", "Index"], outputs=outputs)
        with self.assertRaisesRegex(TypeError, pattern):
            self.check_output()

    @parameterized.expand(
        [
            ("nothing", lambda x, i: None, "reference returned None"),
            ("list", lambda x, i: list(x[i]), "Out is one array in forward, but a list in reference"),
            ("dict", lambda x, i: {"Out": x[i]}, "reference: .* dict"),
        ]
    )
    def test_reference_of_the_wrong_structure(self, _, reference, pattern):
        self.reference = reference
        with self.assertRaisesRegex(TypeError, pattern):
            self.check_output()
