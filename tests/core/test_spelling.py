"""A name is suggested only for what could be a slip for it."""

import unittest

from parameterized import parameterized

from optest import get_op, list_ops
from optest.core.dtypes import KNOWN
from optest.core.errors import unknown

DTYPES = [dtype.name for dtype in KNOWN]
ATTRS = ["axis", "epsilon", "keep_dim", "scale"]


class TestSuggestions(unittest.TestCase):
    @parameterized.expand(
        [
            ("aixs", ATTRS, "axis"),
            ("eps", ATTRS, "epsilon"),
            ("KeepDims", ATTRS, "keep_dim"),
            ("x", ["X", "Y"], "X"),
            ("Output", ["Out", "Mask"], "Out"),
            ("float23", DTYPES, "float32"),
            ("bf16", DTYPES, "bfloat16"),
            ("layernorm", list_ops(), "layer_norm"),
        ]
    )
    def test_a_slip(self, name, valid, meant):
        self.assertIn(f"did you mean {meant!r}?", unknown("name", name, valid))

    @parameterized.expand(
        [
            ("shape", ATTRS),
            ("dim", ATTRS),
            ("e", ATTRS),
            ("", ATTRS),
            ("(.*", ATTRS),
            (None, ATTRS),
            ("Z", ["X", "Y"]),
            ("Bias", ["X"]),
            ("float128", DTYPES),
            ("int4", DTYPES),
            ("object", DTYPES),
        ]
    )
    def test_another_thing_gets_the_valid_names(self, name, valid):
        text = unknown("name", name, valid)
        self.assertNotIn("did you mean", text)
        self.assertEqual([other for other in valid if other not in text], [])

    @parameterized.expand(["absent", "conv7d", "my_kernel"])
    def test_the_ops_are_too_many_to_list(self, name):
        with self.assertRaisesRegex(ValueError, f"^unknown op '{name}'. `optest ops` lists"):
            get_op(name)

    def test_a_long_list_is_cut(self):
        self.assertRegex(unknown("name", "z", [f"slot{n}" for n in range(50)]), "slot39 and 10 more.$")
