"""The built-in ops agree with PyTorch, forward and backward, on every case that PyTorch can express."""

import unittest
from types import SimpleNamespace

import numpy as np
from parameterized import parameterized

from optest.core.op import Parameters
from optest.ops import BUILTINS
from tests.ops.table import Random
from tests.ops.test_catalogue import CASES
from tests.support.markers import needs

# What PyTorch has no counterpart for, whole ops and single cases.
WITHOUT = {
    *(
        "rope",
        "dropout",
        "cast",
        "reshape2",
        "squeeze2",
        "unsqueeze2",
        "slice",
        "split",
        "expand_v2",
        "gather_nd",
    ),
    *("tile_tensor", "tile_tensors", "scatter", "put_along_axis_one_value", "hard_sigmoid_attrs"),
    *(f"{op}_direction{i}" for op in ("cumsum", "cumprod") for i in range(3)),
    *(f"pool2d_{kind}_{label}" for kind in ("max", "avg") for label in ("uneven", "same")),
    *("cumsum_flatten", "conv2d_same", "softmax_with_cross_entropy_probabilities"),
    *("softmax_with_cross_entropy_soft_probabilities", "sigmoid_cross_entropy_with_logits_weighted"),
}
SHARED = [case for case in CASES if not {case.op, case.name} & WITHOUT]


def counterparts():
    """For each op, a function of its inputs and of its attrs as one namespace."""
    import torch
    import torch.nn.functional as F

    def given(tensor, attr):
        return attr if tensor is None else tensor.reshape(())

    def binary(function):
        def aligned(x, y, a):
            rank = max(x.ndim, y.ndim)
            pad = lambda t: (
                t if a.axis == -1 or t.ndim == rank else t[(..., *[None] * (rank - a.axis - t.ndim))]
            )
            return function(pad(x), pad(y))

        return aligned

    def reduction(function):
        def reduce(x, a):
            axes = range(x.ndim) if a.reduce_all or not a.dim else a.dim
            return function(x, tuple(axes), a.keep_dim)

        return reduce

    def prod(x, axes, keep):
        for axis in axes:
            x = x.prod(axis, True)
        return x if keep else x.squeeze(axes)

    def scale(x, s, b, a):
        s, b = given(s, a.scale), given(b, a.bias)
        return s * x + b if a.bias_after_scale else s * (x + b)

    def gather(x, index, axis):
        picked = x.index_select(axis, index.flatten() % x.shape[axis])
        return picked if index.ndim else picked.squeeze(axis)

    def put(x, index, value, a):
        index = index.long() % x.shape[a.Axis]
        value = value[tuple(map(slice, index.shape))]
        if a.Reduce == "assign":  # PyTorch's own gradient reaches the values that were overwritten
            for i in range(index.shape[a.Axis]):
                x = x.scatter(a.Axis, index.narrow(a.Axis, i, 1), value.narrow(a.Axis, i, 1))
            return x
        mode = {"add": "sum", "mul": "prod"}.get(a.Reduce, a.Reduce)
        return x.scatter_reduce(a.Axis, index, value, mode, include_self=a.Include_self)

    def cross_entropy(x, label, a):
        target = label.movedim(a.axis, 1) if a.soft_label else label.squeeze(a.axis).long()
        loss = F.cross_entropy(x.movedim(a.axis, 1), target, ignore_index=a.ignore_index, reduction="none")
        return x.softmax(a.axis), loss.unsqueeze(a.axis)

    def layer_norm(x, weight, bias, a):
        rows = x.flatten(a.begin_norm_axis)
        y = F.layer_norm(rows, rows.shape[-1:], weight, bias, a.epsilon)
        return y.reshape(x.shape), rows.mean(-1), rows.var(-1, unbiased=False)

    def channels_first(function, layout):
        def run(x, *rest):
            axis = 1 if getattr(rest[-1], layout) == "NCHW" else -1
            return function(x.movedim(axis, 1).contiguous(), *rest).movedim(1, axis)

        return run

    def group_norm(x, weight, bias, a):
        return F.group_norm(x, a.groups, torch.ones_like(bias) if weight is None else weight, bias, a.epsilon)

    def batch_norm(x, weight, bias, mean, variance, _, a):
        training = not a.use_global_stats and (a.trainable_statistics or not a.is_test)
        return F.batch_norm(
            x, mean.detach().clone(), variance.detach().clone(), weight, bias, training, eps=a.epsilon
        )

    def conv2d(x, weight, a):
        top, bottom, left, right = np.repeat(a.paddings, 4 // len(a.paddings)) * (
            a.padding_algorithm != "VALID"
        )
        return F.conv2d(
            F.pad(x, (left, right, top, bottom)), weight, None, a.strides, 0, a.dilations, a.groups
        )

    def pool2d(x, a):
        if a.adaptive or a.global_pooling:
            return getattr(F, f"adaptive_{a.pooling_type}_pool2d")(x, a.ksize if a.adaptive else 1)
        window = a.ksize, a.strides, 0 if a.padding_algorithm == "VALID" else a.paddings
        if a.pooling_type == "max":
            return F.max_pool2d(x, *window, ceil_mode=a.ceil_mode)
        return F.avg_pool2d(x, *window, a.ceil_mode, not a.exclusive)

    def matmul(x, y, a):
        return (x.mT if a.trans_x and x.ndim > 1 else x) @ (y.mT if a.trans_y and y.ndim > 1 else y)

    def mul(x, y, a):
        left, right = x.flatten(a.x_num_col_dims), y.flatten(0, a.y_num_col_dims - 1)
        return torch.tensordot(left, right, 1)

    def swiglu(x, y, a):
        x, y = x.chunk(2, -1) if y is None else (x, y)
        return F.silu(x) * y

    same = "abs exp log sqrt rsqrt square reciprocal sin cos tanh sigmoid relu mean bmm where"
    plain = {name: getattr(torch, name) for name in same.split()}
    plain |= {"relu6": F.relu6, "silu": F.silu, "swish": F.silu, "hard_swish": F.hardswish}
    plain |= {"softrelu": F.softplus, "rowwise_add": torch.add, "sum": sum, "equal": torch.eq}
    arithmetic = {
        "add": "add",
        "sub": "sub",
        "mul": "mul",
        "div": "div",
        "pow": "pow",
        "max": "maximum",
        "min": "minimum",
    }
    reductions = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin, "prod": prod}
    return {
        **{name: lambda *args, f=function: f(*args[:-1]) for name, function in plain.items()},
        **{f"elementwise_{name}": binary(getattr(torch, theirs)) for name, theirs in arithmetic.items()},
        **{f"reduce_{name}": reduction(function) for name, function in reductions.items()},
        "pow": lambda x, t, a: x ** given(t, a.factor),
        "scale": scale,
        "clip": lambda x, low, high, a: x.clamp(given(low, a.min), given(high, a.max)),
        "leaky_relu": lambda x, a: F.leaky_relu(x, a.alpha),
        "elu": lambda x, a: F.elu(x, a.alpha),
        "gelu": lambda x, a: F.gelu(x, approximate="tanh" if a.approximate else "none"),
        "softplus": lambda x, a: F.softplus(x, a.beta, a.threshold),
        "hard_sigmoid": lambda x, a: F.hardtanh(a.slope * x + a.offset, 0, 1),
        "swiglu": swiglu,
        "logsumexp": lambda x, a: x.logsumexp(a.axis or tuple(range(x.ndim)), a.keepdim),
        "softmax": lambda x, a: x.softmax(a.axis),
        "log_softmax": lambda x, a: x.log_softmax(a.axis),
        "cumsum": lambda x, a: x.cumsum(a.axis),
        "cumprod": lambda x, a: x.cumprod(a.dim),
        "top_k_v2": lambda x, k, a: tuple(x.topk(int(given(k, a.k)), a.axis, a.largest)),
        "arg_max": lambda x, a: x.argmax(None if a.flatten else a.axis, a.keepdims),
        "matmul_v2": matmul,
        "mul": mul,
        "transpose2": lambda x, a: x.permute(a.axis),
        "flip": lambda x, a: x.flip(a.axis),
        "tile": lambda x, _, __, a: x.tile(a.repeat_times),
        "pad": lambda x, a: F.pad(
            x, np.reshape(a.paddings, (-1, 2))[::-1].ravel().tolist(), value=a.pad_value
        ),
        "tril_triu": lambda x, a: x.tril(a.diagonal) if a.lower else x.triu(a.diagonal),
        "concat": lambda xs, t, a: torch.cat(xs, int(given(t, a.axis))),
        "stack": lambda xs, a: torch.stack(xs, a.axis),
        "gather": lambda x, index, t, a: gather(x, index, int(given(t, a.axis))),
        "index_select": lambda x, index, a: gather(x, index, a.dim),
        "take_along_axis": lambda x, index, a: x.gather(a.Axis, index.long() % x.shape[a.Axis]),
        "put_along_axis": put,
        "scatter_add": lambda x, index, updates, a: x.index_add(0, index, updates),
        "lookup_table_v2": lambda ids, w, a: w[ids] * (ids != a.padding_idx)[..., None],
        "softmax_with_cross_entropy": cross_entropy,
        "onehot_cross_entropy": lambda x, label, a: F.nll_loss(x.log(), label.long(), reduction="none"),
        "sigmoid_cross_entropy_with_logits": lambda x, label, _, a: F.binary_cross_entropy_with_logits(
            x, label, reduction="none"
        ),
        "huber_loss": lambda x, y, a: (F.huber_loss(*torch.broadcast_tensors(x, y), "none", a.delta), y - x),
        "layer_norm": layer_norm,
        "group_norm": channels_first(group_norm, "data_layout"),
        "batch_norm": channels_first(batch_norm, "data_layout"),
        "rms_norm": lambda x, w, a: F.rms_norm(x, a.normalized_shape or x.shape[-1:], w, a.epsilon),
        "conv2d": channels_first(conv2d, "data_format"),
        "pool2d": channels_first(pool2d, "data_format"),
        "scaled_dot_product_attention": lambda q, k, v, mask, a: F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=a.is_causal, scale=a.scale, enable_gqa=True
        ),
    }


def flat(values):
    return [item for value in values for item in (value if isinstance(value, list) else [value])]


def mapped(function, values):
    return [
        mapped(function, v) if isinstance(v, list) else None if v is None else function(v) for v in values
    ]


@needs("torch")
class TestAgainstTorch(unittest.TestCase):
    @parameterized.expand([(case.name, case) for case in SHARED])
    def test_float64(self, _, case):
        self.compare(case, np.float64)

    @parameterized.expand(
        [(c.name, c) for c in SHARED if not c.label and np.complex128 in BUILTINS[c.op].dtypes]
    )
    def test_complex128(self, _, case):
        self.compare(case, np.complex128)

    def compare(self, case, dtype):
        import torch

        self.addCleanup(np.random.set_state, np.random.get_state())
        np.random.seed(0)
        op, drawn = BUILTINS[case.op], case.draw(dtype)
        inputs = [
            [a for _, a in v] if isinstance(v, list) else v for v in (drawn.get(s.name) for s in op.inputs)
        ]
        inputs = mapped(lambda x: x.astype(np.float64) if x.dtype == np.float32 else x, inputs)
        tensors = mapped(lambda x: torch.tensor(x, requires_grad=x.dtype.kind in "fc"), inputs)
        attrs = op.bind_attrs(case.attrs)

        ours, theirs = op(*inputs, **attrs), counterparts()[case.op](*tensors, SimpleNamespace(**attrs))
        outputs, theirs = (r if isinstance(r, tuple) else (r,) for r in (ours, theirs))
        douts = mapped(np.zeros_like, outputs)
        for output, expected, dout in zip(outputs, theirs, douts, strict=False):
            self.assert_close(output, expected.detach())
            if expected.requires_grad:
                dout[...] = Random(dout.shape).draw(dout.dtype)
                expected.backward(torch.tensor(dout), retain_graph=True)
        if op.backward_kernel is None:
            return
        backward_attrs = Parameters.of(op.backward_kernel, len(inputs) + 2).pick(attrs)
        grads = op.backward_kernel(
            tuple(douts) if len(douts) > 1 else douts[0], ours, *inputs, **backward_attrs
        )
        grads = grads if len(inputs) > 1 else [grads]
        pairs = [
            (g, t.grad)
            for g, t in zip(flat(grads), flat(tensors), strict=True)
            if getattr(t, "grad", None) is not None
        ]
        self.assertTrue(pairs)
        for grad, expected in pairs:
            self.assert_close(grad, expected)

    def assert_close(self, actual, tensor):
        self.assertEqual(actual.shape, tuple(tensor.shape))
        np.testing.assert_allclose(actual, tensor.resolve_conj().numpy(), rtol=1e-11, atol=1e-13)
