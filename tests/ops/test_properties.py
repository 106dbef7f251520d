"""Shapes, axes, attrs and dtypes drawn by Hypothesis, against the tables' references."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as shapes

from tests.ops import test_layers, test_movement, test_pointwise, test_reductions
from tests.ops.table import StrictTest
from tests.support.markers import slow
from tests.support.properties import seeded_examples

REFERENCES = {
    **test_pointwise.REFERENCES,
    **test_reductions.REFERENCES,
    **test_movement.REFERENCES,
    **test_layers.REFERENCES,
}
quick = seeded_examples(30)
DTYPES = st.sampled_from(["float64", "float32", "float16", "bfloat16"])
SHAPES = shapes.array_shapes(min_dims=1, max_dims=4, max_side=4)
pairs = lambda low, high: st.lists(st.integers(low, high), min_size=2, max_size=2)


def axes(shape):
    return st.integers(-len(shape), len(shape) - 1)


@slow
class TestProperties(StrictTest):
    def check(self, op, dtype, inputs, outputs="Out", **attrs):
        """``inputs`` holds arrays, and the shapes of those to draw and differentiate by."""
        generator = np.random.default_rng(0)
        drawn = {name: generator.uniform(0.5, 2, s) for name, s in inputs.items() if isinstance(s, tuple)}
        self.op_type, self.dtype, self.inputs, self.attrs = op, dtype, inputs | drawn, attrs
        self.reference = REFERENCES[op]
        self.check_output()
        self.check_grad(list(drawn), outputs, ties="strict")

    @quick
    @given(
        st.sampled_from(["add", "sub", "mul", "div", "pow"]),
        DTYPES,
        shapes.mutually_broadcastable_shapes(num_shapes=2, max_dims=3, max_side=3),
    )
    def test_broadcasting(self, name, dtype, drawn):
        self.check(f"elementwise_{name}", dtype, dict(zip("XY", drawn.input_shapes, strict=True)))

    @quick
    @given(st.sampled_from(["sum", "mean", "max", "min"]), DTYPES, SHAPES, st.booleans(), st.data())
    def test_reductions(self, name, dtype, shape, keep, data):
        dim = data.draw(shapes.valid_tuple_axes(len(shape)))
        self.check(f"reduce_{name}", dtype, {"X": shape}, dim=list(dim), keep_dim=keep)

    @quick
    @given(
        DTYPES,
        shapes.array_shapes(max_dims=3, min_side=2, max_side=6),
        st.booleans(),
        st.booleans(),
        st.data(),
    )
    def test_scans(self, dtype, shape, exclusive, reverse, data):
        axis = data.draw(axes(shape))
        self.check("cumsum", dtype, {"X": shape}, axis=axis, exclusive=exclusive, reverse=reverse)
        self.check("cumprod", dtype, {"X": shape}, dim=axis, exclusive=exclusive, reverse=reverse)

    @quick
    @given(
        DTYPES, shapes.mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2, max_side=3)
    )
    def test_matmul(self, dtype, drawn):
        self.check("matmul_v2", dtype, dict(zip("XY", drawn.input_shapes, strict=True)))

    @quick
    @given(DTYPES, SHAPES, st.data())
    def test_gather(self, dtype, shape, data):
        axis = data.draw(axes(shape))
        index = data.draw(st.lists(st.integers(-shape[axis], shape[axis] - 1), min_size=1, max_size=6))
        self.check("gather", dtype, {"X": shape, "Index": np.array(index)}, axis=axis)

    @quick
    @given(
        DTYPES,
        pairs(5, 7),
        pairs(1, 3),
        pairs(1, 3),
        pairs(0, 2),
        pairs(1, 2),
        st.sampled_from(["EXPLICIT", "SAME", "VALID"]),
        st.integers(1, 2),
    )
    def test_conv2d(self, dtype, image, kernel, strides, paddings, dilations, algorithm, groups):
        inputs = {"Input": (1, 2 * groups, *image), "Filter": (2, 2, *kernel)}
        attrs = {"strides": strides, "paddings": paddings, "dilations": dilations, "groups": groups}
        self.check("conv2d", dtype, inputs, "Output", padding_algorithm=algorithm, **attrs)

    @quick
    @given(
        DTYPES,
        pairs(4, 7),
        st.fixed_dictionaries(
            {
                "ksize": pairs(3, 4),
                "strides": pairs(1, 2),
                "paddings": pairs(0, 1),
                "pooling_type": st.sampled_from(["max", "avg"]),
                **dict.fromkeys(("ceil_mode", "exclusive", "adaptive"), st.booleans()),
            }
        ),
    )
    def test_pool2d(self, dtype, image, attrs):
        self.check("pool2d", dtype, {"X": (1, 2, *image)}, **attrs)
