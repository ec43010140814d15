"""A layer that whitens groups of features, and a network that trains through it.

The input is already white, so at the start every covariance is a multiple of the identity: all its
eigenvalues tie, and only `invsqrtm`'s divided differences give the right gradient.
"""

import torch

import anyeig


class Whitening(torch.nn.Module):
    """ZCA whitening of each group of `size` features, over the batch."""

    def __init__(self, size, ridge=1e-5):
        super().__init__()
        self.size, self.ridge = size, ridge

    def forward(self, x):
        groups = (x - x.mean(0)).unflatten(1, (-1, self.size)).transpose(0, 1)
        covariance = groups.mT @ groups / len(x) + self.ridge * torch.eye(self.size)
        return (groups @ anyeig.invsqrtm(covariance)).transpose(0, 1).flatten(1)


def main():
    torch.manual_seed(0)
    x = Whitening(16)(torch.randn(512, 16))
    y = torch.sin(x[:, :1]) + x[:, 1:2] * x[:, 2:3]
    first = torch.nn.Linear(16, 16)
    torch.nn.init.eye_(first.weight)
    network = torch.nn.Sequential(first, Whitening(4), torch.nn.ReLU(), torch.nn.Linear(16, 1))
    optimizer = torch.optim.Adam(network.parameters(), lr=0.03)
    for step in range(201):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(network(x), y)
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step:3}: loss = {loss.item():.3f}")
    covariance = network[:2](x)[:, :4].T.cov(correction=0)
    print(f"a whitened group is {(covariance - torch.eye(4)).abs().max():.0e} from the identity")


if __name__ == "__main__":
    main()
