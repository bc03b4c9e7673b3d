"""The loss in a plain PyTorch loop, on made-up rows in which the group is the loudest signal.

SimCLR is the same loss with everyone in one group. It spends its embedding on the group; CCL has no reason to.
"""

import torch
from torch import nn

from ccl_dist import ConditionalInfoNCE

torch.manual_seed(0)
groups = torch.randint(2, (1024,))
rows = torch.cat([torch.randn(1024, 4), 4 * (groups[:, None] - 0.5).expand(-1, 4)], dim=1)


def pretrain(conditions: torch.Tensor) -> nn.Module:
    encoder = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 8))
    optimizer = torch.optim.AdamW(encoder.parameters(), lr=1e-2)
    criterion = ConditionalInfoNCE(temperature=0.25)
    for _ in range(25):
        for batch in torch.randperm(len(rows)).split(128):
            first, second = rows[batch] + 0.5 * torch.randn(2, len(batch), 8)  # two noisy views
            loss = criterion(encoder(first), encoder(second), conditions[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return encoder


@torch.no_grad()
def distance_between_groups(encoder: nn.Module) -> float:
    z = nn.functional.normalize(encoder(rows))
    return (z[groups == 0].mean(dim=0) - z[groups == 1].mean(dim=0)).norm().item()


simclr = distance_between_groups(pretrain(torch.zeros_like(groups)))
ccl = distance_between_groups(pretrain(groups))
print(f"Distance between the groups' mean embeddings: SimCLR {simclr:.2f}, CCL {ccl:.2f}")
assert ccl < simclr / 2
