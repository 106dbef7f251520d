"""pytest.mark.parametrize does nothing on a TestCase, so an OpTest refuses it."""

import sys
import unittest
from unittest import mock

import pytest
from parameterized import parameterized

from optest import OpTest

DTYPES = pytest.mark.parametrize("dtype, size", [("float32", 1), ("float16", 2)])


def errors_of(decorate=lambda method: method, on_class=lambda cls: cls, takes_dtype=True):
    method = (lambda self, dtype="float64", size=3: None) if takes_dtype else (lambda self: None)
    method.__name__ = "test"  # pytest takes a lambda for an argument of the mark
    base = on_class(type("Base", (OpTest,), {"test": decorate(method), "__module__": __name__}))
    result = unittest.TestResult()
    type("Test", (base,), {"__module__": __name__})("test").run(result)
    return [text for _, text in result.errors + result.failures]


class TestParametrize(unittest.TestCase):
    @parameterized.expand(["decorate", "on_class"])
    def test_it_is_an_error_that_names_the_remedy(self, place):
        (error,) = errors_of(**{place: DTYPES})
        self.assertRegex(error, r"no effect on Test\.test.*parameterized\.expand")

    def test_other_marks_are_no_error(self):
        self.assertEqual(errors_of(pytest.mark.skipif(False, reason="never")), [])

    def test_a_modules_mark_counts_only_for_a_method_that_takes_its_names(self):
        with mock.patch.object(sys.modules[__name__], "pytestmark", DTYPES, create=True):
            self.assertIn("parameterized.expand", errors_of()[0])
            self.assertEqual(errors_of(takes_dtype=False), [])
