"""A test's random data depends on its name and OPTEST_SEED, and on nothing else."""

import os
import random
import unittest
from unittest import mock

import numpy as np

from optest import GradientChecker, OpTest
from tests.support.cases import Case, Project, problems, run_cases, uniform
from tests.support.markers import slow


def draw():
    return np.random.random(), random.random()


def recording(log, name="Drawing", base=OpTest, module="somewhere"):
    """A class that never calls super(), and logs its random numbers."""
    members = {
        "__module__": module,
        "setUpClass": classmethod(lambda cls: log.update(setUpClass=draw())),
        "setUp": lambda self: log.update({self._testMethodName: draw()}),
        "test_a": lambda self: self.addCleanup(draw),
        "test_b": lambda self: self.fail(draw()),
    }
    return type(name, (base,), members)


def drawn(**options):
    log = {}
    run_cases(recording(log, **options))
    return log


class TestSeeding(Case):
    def test_same_names_same_data(self):
        first = drawn()
        draw()
        self.assertEqual(first, drawn(module="elsewhere"))
        self.assertEqual(first, drawn(base=GradientChecker))
        self.assertEqual(len({number for pair in first.values() for number in pair}), 6)

    def test_order_makes_no_difference(self):
        log = {}
        cls = recording(log)
        run_cases(cls("test_b"), cls("test_a"))
        self.assertEqual(log, drawn())

    def test_class_name_and_seed_change_it(self):
        first, renamed = drawn(), drawn(name="Other")
        with mock.patch.dict(os.environ, OPTEST_SEED="-123456789012"):
            reseeded = drawn()
        for other in (renamed, reseeded):
            self.assertFalse(set(first.values()) & set(other.values()))

    def test_the_default_seed_is_zero(self):
        os.environ.pop("OPTEST_SEED", None)
        default = drawn()
        os.environ["OPTEST_SEED"] = "0"
        self.assertEqual(default, drawn())

    def test_a_bad_seed_is_reported(self):
        os.environ["OPTEST_SEED"] = "abc"
        self.assertIn("OPTEST_SEED must be a whole number", problems(run_cases(recording({})))[0])

    def expect_no_draw(self, action):
        states = np.random.get_state(), random.getstate()
        action()
        after = draw()
        np.random.set_state(states[0])
        random.setstate(states[1])
        self.assertEqual(after, draw())

    def test_generators_are_restored_after_cleanups_and_failures(self):
        self.expect_no_draw(drawn)

    def test_debug_is_seeded_too(self):
        log = {}
        self.expect_no_draw(recording(log)("test_a").debug)
        self.assertEqual(log["test_a"], drawn()["test_a"])

    def test_a_check_leaves_the_generators_alone(self):
        def mask(x):
            return (np.random.random(x.shape) < 0.7) * (1 + random.random())

        self.use(lambda x: x * mask(x), lambda dout, out, x: dout * out / x)
        self.inputs, self.reference = {"X": uniform(5, 6)}, lambda x: mask(x) * x
        self.expect_no_draw(self.check_output)
        self.expect_no_draw(lambda: self.check_grad("X", "Out"))

    def test_the_checker_draws_from_its_own_generator(self):
        self.use_square(2.1)
        messages = set()
        for _ in range(2):
            draw()
            with self.fails() as caught:
                self.check_grad("X", "Out")
            messages.add(str(caught.exception))
        self.assertEqual(len(messages), 1)

    def test_super_does_not_repeat_the_numbers(self):
        log = {}

        class Child(recording(log)):
            @classmethod
            def setUpClass(cls):
                log["child"] = draw()
                super().setUpClass()

        run_cases(Child)
        self.assertNotEqual(log["child"], log["setUpClass"])

    def test_a_mixins_set_up_class_runs_seeded(self):
        log = []

        class Mixin:
            @classmethod
            def setUpClass(cls):
                log.append(draw())

        class Fixture(Mixin, unittest.TestCase):
            pass

        static = {"setUpClass": staticmethod(lambda: log.append(draw()))}
        for bases, members in [((Mixin, OpTest), {}), ((OpTest, Fixture), {}), ((OpTest,), static)]:
            run_cases(type("Mixed", bases, {"test": lambda self: None, **members}))
        self.assertEqual(log, log[:1] * 3)


PRINTING = """
    import random
    import numpy as np
    from optest import OpTest

    class TestData(OpTest):
        @classmethod
        def setUpClass(cls):
            cls.shared = np.random.random()

        def test_print(self):
            print(f"\\ndata {self.shared} {np.random.random()} {random.random()}")
"""


@slow
class TestRunners(unittest.TestCase):
    def test_same_data_under_unittest_and_pytest(self):
        project = Project(self, {"test_one.py": PRINTING, "deep/test_two.py": PRINTING})
        outputs = [
            project.python("-m", "unittest", "discover", PYTHONHASHSEED="1")[1],
            project.python("-m", "pytest", "-s", "deep", PYTHONHASHSEED="2")[1],
        ]
        first, second = ([line for line in text.splitlines() if line.startswith("data ")] for text in outputs)
        self.assertEqual((len(first), first), (1, second))
