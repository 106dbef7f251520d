"""docs/api.md has every public name, with its present signature and a word on each parameter."""

import inspect
import re
import unittest
from operator import attrgetter

import optest
import optest.compat
from tests.project.test_docs import BLOCK, ROOT

PAGE = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
SIGNATURE = re.compile(r"^([\w.]+)(\(.*?\))$", re.MULTILINE | re.DOTALL)
SECTIONS = re.split(r"^#+ ", PAGE, flags=re.MULTILINE)
# By name: the signature as the page writes it, and the section that has it.
SHOWN = {
    name: (" ".join(written.split()), section)
    for section in SECTIONS
    for block in BLOCK.finditer(section)
    for name, written in SIGNATURE.findall(block[3])
}


def signature_of(name):
    """Without annotations and ``self``."""
    parameters = inspect.signature(attrgetter(name)(optest)).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"])


def section(title):
    return next(text for text in SECTIONS if text.startswith(f"{title}\n"))


def unmentioned(names, text):
    return sorted(name for name in names if f"`{name}`" not in text)


class TestApiPage(unittest.TestCase):
    def test_every_public_name_is_there(self):
        self.assertEqual(unmentioned({*optest.__all__, *optest.compat.__all__}, PAGE), [])

    def test_every_function_and_check_has_a_signature(self):
        due = {name for name in optest.__all__ if inspect.isfunction(getattr(optest, name))}
        for cls in (optest.OpTest, optest.GradientChecker):
            methods = (name for name in vars(cls) if inspect.isfunction(getattr(cls, name, None)))
            due |= {f"{cls.__name__}.{name}" for name in methods if not name.startswith("_")}
        self.assertEqual(due - SHOWN.keys(), set())

    def test_the_signatures_are_the_codes(self):
        for name, (written, _) in SHOWN.items():
            self.assertEqual(name + written, name + str(signature_of(name)).replace("'", '"'))

    def test_every_parameter_is_described(self):
        for name, (_, own) in SHOWN.items():
            described = own + section("Shared parameters")
            self.assertEqual(unmentioned(signature_of(name).parameters, described), [], name)

    def test_every_attribute_of_optest_is_described(self):
        self.assertEqual(unmentioned(optest.OpTest.__annotations__, section("Attributes")), [])

    def test_the_fields_of_a_result_exist(self):
        first_cells = "".join(re.findall(r"^\|[^|]*", section("Result"), re.MULTILINE))
        fields = re.findall(r"`(\w+)`", first_cells)
        result = optest.Result("output", "relu", "float32", "numpy")
        self.assertIn("status", fields)
        self.assertEqual([name for name in fields if not hasattr(result, name)], [])
