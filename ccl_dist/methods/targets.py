"""What terms aim at: a pretrained network's features, with each row moved as if its group were like the others.

The moves use each row's true group, or a guess where it is not known (negative). The network that learns the targets
is never told it. A group's "map" is the affine map of nn/transport.py, which gives it the covariance of all groups.

Every function takes the `features` [rows, any] and `groups` [rows] of all rows, and fits on the rows `train`, which
come in random order. It reads no others: a row's target is computed when it is asked for.
"""

import numpy as np

from ccl_dist.core.arrays import Computed, Floats, Ints, Matrix, Rows
from ccl_dist.core.errors import UserError
from ccl_dist.nn.transport import TRANSPORT_ROWS, Membership, moved_by, onto_one_gaussian, principal_axes

ANCHOR_COMPONENTS = 192


def distillation_targets(features: Rows, groups: Ints, train: Ints, dim: int, strength: float) -> Rows:
    """Return the targets [rows, dim] for a student that ends in an MLP of its own, and so may take any space.

    The leading principal components are half whitened, so that the student does not spend itself on the first few.
    Each row then goes along its group's optimal map onto the pooled distribution. `strength` is the share of the way
    that it goes, up to 1. Finally the targets are scaled to a mean variance of 1.
    """
    sample = features[train]
    if dim > sample.shape[1]:
        raise UserError(
            f"hide.dim={dim} is more than the teacher's {sample.shape[1]} features. Lower it.",
            code="wider-than-teacher",
        )
    mean = sample.mean(axis=0)
    centred = sample - mean
    axes = principal_axes(centred)[:, :dim]
    axes = axes * np.sign(axes.sum(axis=0))  # or a run that resumes elsewhere might find an axis turned round
    axes /= np.sqrt((centred @ axes).std(axis=0).clip(1e-6))  # half whitened: over the root of the standard deviation
    reduced = centred @ axes
    known = groups[train] >= 0

    membership = Membership.fit(reduced, groups, train) if strength else None
    maps = onto_one_gaussian(reduced[known], groups[train][known], membership.n_groups) if membership else None

    def moved(x: Floats, rows: Ints) -> Floats:
        """Return the reduced features x of these rows, after the move."""
        if membership is None or maps is None:
            return x
        return x + min(strength, 1) * (moved_by(x, membership.chances(x, groups[rows]), maps) - x)

    scale = np.sqrt(moved(reduced, train).var(axis=0).mean()).clip(1e-12)

    def targets(rows: Ints) -> Matrix:
        return (moved((features[rows] - mean) @ axes, rows) / scale).astype(np.float32)

    return Computed(len(features), targets)


def anchor_targets(features: Rows, groups: Ints, train: Ints, strength: float) -> Rows:
    """Return targets [rows, any] in the network's own space, so that heads which were fitted there keep working.

    Each group's mean moves onto the overall one. Within the leading principal components, which the rows are enough to
    estimate, its covariance is moved onto the pooled one too. `strength` is the share of the way that rows go, up to 1.
    """
    train = train[:TRANSPORT_ROWS]
    sample = features[train]
    mean = sample.mean(axis=0)
    centred = sample - mean
    membership = Membership.fit(centred, groups, train) if strength else None
    if membership is None:
        return features
    axes = principal_axes(centred)[:, :ANCHOR_COMPONENTS].astype(np.float32)
    train_groups = groups[train]
    by_group = (centred[train_groups == group] for group in range(membership.n_groups))
    # Each group's mean less the overall mean, [groups, any].
    offsets = np.stack([members.sum(axis=0, dtype=float) / max(len(members), 1) for members in by_group])
    known = train_groups >= 0
    within_groups = (centred @ axes)[known] - (offsets @ axes)[train_groups[known]]
    maps = onto_one_gaussian(within_groups, train_groups[known], membership.n_groups)

    def targets(rows: Ints) -> Matrix:
        x = features[rows]
        chances = membership.chances(x - mean, groups[rows])  # [rows, groups], one-hot where the group is known
        offset = chances @ offsets
        leading = (x - mean - offset) @ axes
        # What the map changes in the leading components, back in the features' space, less the group's offset.
        move = (moved_by(leading, chances, maps) - leading) @ axes.T - offset
        return (x + min(strength, 1) * move).astype(np.float32)

    return Computed(len(features), targets)
