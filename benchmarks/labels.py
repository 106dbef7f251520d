"""Decides, without optest, in which dtypes the fault of a variant is large enough to count."""

import torch

from benchmarks.emulation import PLAIN

# Draws of their own, which the rules are not tried on.
SEEDS = (-1, -2, -3)
# A fault counts at this many times the error of right code.
MARGIN = 3
# And only above this share of the dtype's eps. Truncation shrinks a tensor by about 0.36 eps.
FLOOR = 0.25


def cotangent(reference, args):
    return torch.randn_like(reference(*args))


def results(fn, args, dout):
    """The output and each gradient."""
    out = fn(*args)
    return [out.detach(), *torch.autograd.grad(out, [x for x in args if x.requires_grad], dout)]


def truth(reference, args, dout):
    wide = [x.detach().double().requires_grad_() if x.requires_grad else x for x in args]
    return results(reference, wide, dout.double())


def errors(tensors, true_tensors):
    """A row for each tensor: its rms error, its largest error and its error of scale, all relative."""
    rows = []
    for tensor, true in zip(tensors, true_tensors, strict=True):
        error, size = tensor.double() - true, true.norm()
        largest, scale = error.abs().max() / true.abs().max(), (error * true).sum().abs() / size**2
        rows.append([error.norm() / size, largest, scale])
    return torch.tensor(rows)


def measurable_faults(family, dtype):
    """The wrong variants that on every draw err far more than the reference and PLAIN do on any."""
    # To keep something in the dtype is no fault where that is float32.
    faults = [name for name in family.wrong if dtype != torch.float32 or not name.startswith("narrow")]
    functions = {"reference": family.reference} | {name: family.kernel(name) for name in (PLAIN, *faults)}
    seen = {name: [] for name in functions}
    for seed in SEEDS:
        args = family.arguments(dtype, seed)
        dout = cotangent(family.reference, args)
        true = truth(family.reference, args, dout)
        for name, fn in functions.items():
            seen[name].append(errors(results(fn, args, dout), true))
    usual = torch.stack(seen["reference"] + seen[PLAIN]).amax(0)
    limit = (MARGIN * usual).clamp(min=FLOOR * torch.finfo(dtype).eps)
    return [name for name in faults if all((draw > limit).any() for draw in seen[name])]
