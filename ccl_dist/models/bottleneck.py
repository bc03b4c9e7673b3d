"""The last layer of an encoder that hides the attribute."""

from torch import Tensor, nn

GRID = 0.75  # in standard deviations


class Bottleneck(nn.Module):
    """[n, fan_in] -> [n, dim]: a few standardised outputs, rounded to a grid.

    Without the rounding, what training has merely shrunk is still there in the last digits, where trees find it.
    """

    def __init__(self, fan_in: int, dim: int, keeps_leading: bool = False) -> None:
        """With `keeps_leading` it starts by passing on the first inputs, for those that come in order of importance."""
        super().__init__()
        self.linear = nn.Linear(fan_in, dim, bias=False)
        if keeps_leading and dim <= fan_in:
            nn.init.eye_(self.linear.weight)
        self.standardise = nn.BatchNorm1d(dim, affine=False)

    def forward(self, x: Tensor) -> Tensor:
        z = self.standardise(self.linear(x))
        rounded = (z.detach() / GRID).round() * GRID + 0.0  # adding zero takes the sign off -0.0, which would tell
        return rounded + (z - z.detach())  # the gradient passes as if nothing were rounded
