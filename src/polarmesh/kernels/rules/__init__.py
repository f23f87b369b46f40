"""The rules' Triton forms. Each module is the twin of the one in `optim.rules` that names it.

In all, `numbers` points to what the rule's `kernel_numbers` gave. A rule on matrices has a
`direction` that is linear in the gradient and the momentum, and may have `transform_calls`. An
elementwise rule has `begin` and `update`. The rescaling stages need no form: their passes are the
same for every rule, and their maths runs in torch.
"""
