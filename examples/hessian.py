"""Find the top Hessian eigenvalues of a small network, and differentiate the largest.

The Hessian is never formed. Needs torch. Run: python examples/hessian.py
"""

import torch
from torch import nn
from torch.func import functional_call, grad, vjp, vmap

import anyeig


def main():
    torch.manual_seed(0)
    inputs = torch.randn(256, 10)
    labels = (inputs[:, 0] * inputs[:, 1] > 0).long()
    network = nn.Sequential(nn.Linear(10, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh())
    network.append(nn.Linear(32, 2))
    shapes = {name: p.shape for name, p in network.named_parameters()}

    def loss(weights):
        pieces = weights.split([shape.numel() for shape in shapes.values()])
        named = {name: x.view(shapes[name]) for name, x in zip(shapes, pieces, strict=True)}
        return nn.functional.cross_entropy(functional_call(network, named, inputs), labels)

    def hessian_times(x, weights):
        _, times = vjp(grad(loss), weights)
        return vmap(times, in_dims=1, out_dims=1)(x)[0]

    def top_pairs(weights, k):
        hessian = anyeig.Operator(hessian_times, len(weights), like=weights, params=(weights,))
        return anyeig.partial_eigh(hessian, k)

    weights = nn.utils.parameters_to_vector(network.parameters()).detach()
    for _ in range(300):
        weights = weights - 0.3 * grad(loss)(weights)
    result = top_pairs(weights, 5)
    print(f"{len(weights)} weights, loss {loss(weights):.3f}, {result.n_matvecs} products")
    print("top eigenvalues:", result.eigenvalues.flip(0))

    # The largest is the sharpness. A short step against its gradient lowers it as predicted.
    sharpness = top_pairs(weights.requires_grad_(), 1).eigenvalues[0]
    (slope,) = torch.autograd.grad(sharpness, weights)
    step = 0.01 * slope / slope.norm()
    after = top_pairs(weights.detach() - step, 1).eigenvalues[0]
    predicted = sharpness.detach() - step @ slope
    print(
        f"sharpness {sharpness.detach():.4f}; after a step {after:.4f}, predicted {predicted:.4f}"
    )


if __name__ == "__main__":
    main()
