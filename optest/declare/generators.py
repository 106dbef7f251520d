"""The global generators that a test's data may come from: Python's, NumPy's and the imported frameworks'."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from optest.core.seeding import seeded
from optest.core.turns import turn

# PyTorch and Paddle use NumPy's algorithm, and with its seed would repeat its bits.
_TORCH_SALT, _PADDLE_SALT = 0x5BD1E995, 0x27D4EB2F

# For each test that is running, in the order of their starts, what puts the generators back.
_running: list[ExitStack] = []


@contextmanager
def seeded_test(seed: int) -> Iterator[None]:
    """Imports nothing and starts no device. The test holds no turn, as it may check in other threads."""
    with turn(), ExitStack() as stack:
        stack.enter_context(seeded(seed))
        if torch := _imported("torch", "default_generator"):
            _seed_torch(torch, seed ^ _TORCH_SALT, stack)
        if paddle := _imported("paddle", "get_rng_state"):
            _seed_paddle(paddle, seed ^ _PADDLE_SALT, stack)
        _running.append(undo := stack.pop_all())
    try:
        yield
    finally:
        with turn():
            _end(undo)


def _end(undo: ExitStack) -> None:
    """Tests in several threads may overlap. The last to end then puts back what the first one found."""
    at = _running.index(undo)
    del _running[at]
    if at == len(_running):
        undo.close()
    else:
        later = _running[at]
        undo.push(later.pop_all())
        later.push(undo)


def _imported(name: str, attribute: str) -> Any:
    """None also for a mock, and while another thread is importing it."""
    module = sys.modules.get(name)
    spec = getattr(module, "__spec__", None)
    is_ready = spec is not None and not getattr(spec, "_initializing", False) and attribute in vars(module)
    return module if is_ready else None


def _seed_torch(torch: Any, seed: int, stack: ExitStack) -> None:
    generators = [torch.default_generator]
    for device in filter(None, (getattr(torch, name, None) for name in ("cuda", "xpu"))):
        if device.is_initialized():
            generators += device.default_generators
        elif getattr(
            device, "_is_compiled", lambda: True
        )():  # noting a seed formats the stack, which is slow
            # It has no state to save, and notes the seed for its start. The CPU's is the user's last.
            stack.callback(device.manual_seed_all, torch.initial_seed())
            device.manual_seed_all(seed)
    for generator in generators:
        stack.callback(generator.set_state, generator.get_state())
        generator.manual_seed(seed)
    if torch.backends.mps.is_available():
        stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        torch.mps.manual_seed(seed)


def _seed_paddle(paddle: Any, seed: int, stack: ExitStack) -> None:
    for place in {"cpu", paddle.get_device(), *paddle.device.get_available_device()[:1]}:
        stack.callback(paddle.set_rng_state, paddle.get_rng_state(place), place)
    paddle.seed(seed % 2**31)
