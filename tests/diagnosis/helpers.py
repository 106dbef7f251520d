"""What the tests of diagnosis share: they plant a fault, and read the failure."""

import itertools

import numpy as np

from optest import CheckError, OpTest, register_op
from optest.report import journal

_numbers = itertools.count()


class Diagnosed(OpTest):
    """An input is given as an array, or as the shape of a random one."""

    output_slots = ["Out"]
    traits = {}

    def uniform(self, low, high, *shape):
        return np.random.uniform(low, high, shape)

    def declare(self, forward, backward, inputs):
        self.inputs = {n: np.random.normal(size=v) if isinstance(v, tuple) else v for n, v in inputs.items()}
        op = register_op(f"diagnosed_{next(_numbers)}", list(inputs), self.output_slots, **self.traits)(
            forward
        )
        if backward:
            op.backward(backward)
        self.op_type = op.name

    def failure_of(self, check, *arguments, **options):
        entries = []
        with journal.listening(entries.append), self.assertRaises(CheckError) as caught:
            check(*arguments, **options)
        self.message, self.result = str(caught.exception), entries[0].result
        self.assertLessEqual(len(self.message.splitlines()), 20)
        return self.result.failure

    def gradient_failure(self, forward, backward, **inputs):
        self.declare(forward, backward, inputs)
        checked = [name for name, array in self.inputs.items() if array.dtype.kind != "i"]
        return self.failure_of(self.check_grad, checked, self.output_slots)

    def output_failure(self, forward, reference, **inputs):
        self.declare(forward, None, inputs)
        self.reference = reference
        return self.failure_of(self.check_output)

    def explains(self, cause, forward, backward, **inputs):
        return self.has_cause(self.gradient_failure(forward, backward, **inputs), cause)

    def has_cause(self, failure, cause):
        """``cause`` is a pattern, or None if no cause may be given."""
        if cause is None:
            self.assertIsNone(failure.cause, self.message)
            self.assertNotIn("cause:", self.message)
        else:
            self.assertRegex(failure.cause or "", cause, self.message)
            self.assertIn(f"  cause: {failure.cause}\n", self.message)
        return failure


def rows(reduce, x):
    return reduce(x, axis=-1, keepdims=True)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    e = np.exp(x - rows(np.max, x))
    return e / rows(np.sum, e)


def sin_grad(g, y, x):
    return g * np.cos(x)


def changed(kernel, where, factor):
    """``kernel`` with part of its result multiplied."""

    def wrong(*arrays):
        result = np.array(kernel(*arrays))
        result[where] *= factor
        return result

    return wrong
