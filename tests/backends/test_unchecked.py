"""What an implementation leaves out of a check does not pass in silence."""

import importlib
import warnings

import numpy as np
from parameterized import parameterized

from optest import WeakCheckWarning
from tests.support.cases import Case, statuses, uniform
from tests.support.markers import needs


@needs("torch")
class TestOmittedOutputs(Case):
    def setUp(self):
        self.op = self.use(
            lambda x: (x * x, 3 * x), lambda dout, out, x: 2 * x * dout[0] + 3 * dout[1], outputs=["A", "B"]
        )
        x = uniform(3, 4)
        self.inputs, self.outputs = {"X": x}, {"A": x * x, "B": 3 * x}
        self.op.implementation("whole", framework="torch")(lambda x: (x * x, 3 * x))

    def attach_short(self):
        self.op.implementation("short", framework="torch")(lambda x: x * x)

    @parameterized.expand(
        [
            ("check_grad", {}),
            ("check_grad", {"modes": ["forward"]}),
            ("check_double_grad", {}),
            ("check_edges", {}),
            ("check_sweep", {"max_cases": 4}),
            ("check_sweep", {"max_cases": 4, "modes": []}),
        ]
    )
    def test_named_in_output_names(self, name, options):
        self.attach_short()
        check, options = getattr(self, name), {"implementations": ["whole", "short"], **options}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", WeakCheckWarning)
            named, unnamed = check("X", ["A", "B"], **options), check("X", "A", **options)
        said = [
            [part.implementation for part in result.implementations if "give B" in str(part.weaknesses)]
            for result in (named, unnamed)
        ]
        self.assertEqual(said, [["short"], []])

    def test_an_output_that_only_the_ops_own_kernel_gives(self):
        self.attach_short()
        self.outputs = None
        with self.assertWarnsRegex(WeakCheckWarning, "no other implementation gives B"):
            self.check_output(implementations=["numpy", "short"])
        self.check_output(implementations=["numpy", "short"], no_check_set=["B"])
        self.check_output(implementations=["whole", "short"])
        self.check_output()

    def test_not_named(self):
        self.attach_short()
        self.assertEqual(self.check_grad().status, "passed")

    def test_expected(self):
        self.attach_short()
        with self.weak("does not give B.*no_check_set"):
            result = self.check_output()
        self.assertEqual(statuses(result), {"numpy": "passed", "whole": "passed", "short": "weak"})
        self.assertEqual(self.check_output(no_check_set=["B"]).status, "passed")

    def test_compared_in_pairs(self):
        self.assertEqual(self.compare_grad("X", ["A", "B"]).status, "passed")
        self.attach_short()
        with self.weak("one of the two does not give B"):
            self.compare_grad("X", ["A", "B"])

    def test_a_python_api_need_not_give_all_that_the_op_does(self):
        self.python_api, self.python_api_framework = lambda x: x * x, "torch"
        self.assertEqual(self.check_output().status, "passed")
        self.assertEqual(self.check_output(implementations=["python_api"]).status, "passed")
        self.assertEqual(self.check_grad("X", "A").status, "passed")
        with self.weak("does not give B"):
            self.check_grad("X", ["A", "B"])


class Parameters:
    def setUp(self):
        self.op = self.use(
            lambda x: np.where(x > 0, x, x / 4), lambda dout, out, x: np.where(x > 0, dout, dout / 4)
        )
        self.inputs = {"X": uniform(3, 4, dtype="float32") * np.float32([1, -1, 1, -1])}
        self.module = importlib.import_module(self.framework).nn.PReLU()

    def test_a_gradient_check_warns(self):
        self.op.implementation("module", framework=self.framework, dtypes=["float32"])(self.module)
        self.assertEqual(self.check_output().status, "passed")
        with self.weak("parameters .*weight.* not checked.*gradcheck"):
            self.assertEqual(statuses(self.check_grad()), {"numpy": "passed", "module": "weak"})
        for check in (self.compare_grad, self.check_edges):
            with self.weak("parameters .*weight.* not checked"):
                check()

    def test_a_method_as_python_api(self):
        self.python_api, self.python_api_framework = self.module.forward, self.framework
        with self.weak("parameters .*weight.* not checked"):
            self.check_grad()

    def test_frozen_parameters_are_constants(self):
        self.freeze(*self.module.parameters())
        self.op.implementation("module", framework=self.framework, dtypes=["float32"])(self.module)
        self.assertEqual(self.check_grad().status, "passed")


@needs("torch")
class TestTorchParameters(Parameters, Case):
    framework = "torch"

    def freeze(self, parameter):
        parameter.requires_grad = False


@needs("paddle")
class TestPaddleParameters(Parameters, Case):
    framework = "paddle"

    def freeze(self, parameter):
        parameter.stop_gradient = True
