"""What terms aim at: a pretrained network's features, with each row moved as if its group were like the others.

The moves use each row's true group. The network that learns the targets is never told it.
Every function takes the `features` [rows, any] and `groups` [rows] of all rows, and fits on the rows `train`, which
come in random order.
"""

import numpy as np

from ccl_dist.core.arrays import Ints, Matrix
from ccl_dist.core.errors import UserError
from ccl_dist.nn.transport import TRANSPORT_ROWS, group_chances, principal_axes, transported

ANCHOR_COMPONENTS = 192


def distillation_targets(features: Matrix, groups: Ints, train: Ints, dim: int, strength: float) -> Matrix:
    """[rows, dim], for a student with a head of its own.

    The leading principal components are half whitened, so that the student does not spend itself on the first few.
    Each row then goes along its group's optimal map onto the pooled distribution: all the way from a `strength` of 1.
    """
    if dim > features.shape[1]:
        raise UserError(f"hide.dim={dim} is more than the teacher's {features.shape[1]} features. Lower it.")
    x = features - features[train].mean(axis=0)
    axes = principal_axes(x[train])[:, :dim]
    x = x @ (axes * np.sign(axes.sum(axis=0)))  # or a run that resumes elsewhere might find an axis turned round
    x /= np.sqrt(x[train].std(axis=0).clip(1e-6))
    if strength:
        x += min(strength, 1) * (transported(x, groups, train) - x)
    return (x / np.sqrt(x[train].var(axis=0).mean()).clip(1e-12)).astype(np.float32)


def anchor_targets(features: Matrix, groups: Ints, train: Ints, strength: float) -> Matrix:
    """[rows, any], in the network's own space, so that heads which were fitted there keep working.

    Each group's mean moves onto the overall one. Within the leading principal components, which the rows are enough to
    estimate, its covariance is moved onto the pooled one too. Rows go all the way from a `strength` of 1.
    """
    train = train[:TRANSPORT_ROWS]
    centred = features - features[train].mean(axis=0)
    axes = principal_axes(centred[train])[:, :ANCHOR_COMPONENTS].astype(np.float32)
    chances = group_chances(centred, groups, train)
    if chances is None or not strength:
        return features
    known = train[groups[train] >= 0]
    members = chances[known]
    offsets = chances @ (members.T @ centred[known] / members.sum(axis=0).clip(1)[:, None])
    leading = (centred - offsets) @ axes
    move = (transported(leading, groups, train, chances) - leading) @ axes.T - offsets
    return (features + min(strength, 1) * move).astype(np.float32)
