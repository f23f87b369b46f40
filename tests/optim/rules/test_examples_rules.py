"""The rules in examples/, beside float64 references."""

import pytest
import torch
from matrices import error
from optim.rules_for_tests import from_the_examples
from optim_helpers import give_gradients, parameters

import polarmesh as pm


def soap(w, gradients, lr):
    m = v = left = right = 0.0
    for step, g in enumerate(gradients):
        if step:
            m, v = 0.95 * m + 0.05 * g, 0.95 * v + 0.05 * (q_left.T @ g @ q_right) ** 2  # noqa: F821
            rotated = q_left.T @ m @ q_right / ((v / (1 - 0.95**step)).sqrt() + 1e-8)  # noqa: F821
            w = w - lr / (1 - 0.95**step) * q_left @ rotated @ q_right.T  # noqa: F821
        left, right = 0.95 * left + 0.05 * g @ g.T, 0.95 * right + 0.05 * g.T @ g
        if not step:
            q_left, _, q_right = torch.linalg.svd(g)
            q_right = q_right.T
        elif step % 10 == 9:
            q_left, q_right = torch.linalg.qr(left @ q_left).Q, torch.linalg.qr(right @ q_right).Q
    return w


def adamuon(w, gradients, lr):
    m = v = 0.0
    for g in gradients:
        m = 0.95 * m + 0.05 * g
        o = pm.orthogonalize((0.05 * g + 0.95 * m).sign(), "fast")
        v = 0.95 * v + 0.05 * o * o
        u = o / (v.sqrt() + 1e-8)
        w = w - lr * 0.2 * w.numel() ** 0.5 * u / u.norm()
    return w


@pytest.mark.parametrize(("name", "formula"), [("Soap", soap), ("AdaMuon", adamuon)])
def test_it_is_its_formula(name, formula):
    (param,) = params = parameters((12, 12), dtype=torch.float64)
    optimizer = pm.Muon(params, 0.01, 0.0, rule=from_the_examples(f"{name.lower()}.py", name))
    start, gradients = param.detach().clone(), []
    for step in range(22):
        give_gradients(params, step)
        gradients.append(param.grad)
        optimizer.step()
    assert error(param - start, formula(start, gradients, 0.01) - start) < 1e-7
