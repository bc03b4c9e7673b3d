"""One rank of any world, on a GPU that is not there. All use of torch's private test tools is in this package.

Tensors on the `meta` device have shapes and no values, so a whole step runs there in the host's time alone. That
cannot show DDP's reducer, the kernels that the compiler would fuse, real streams or a rendezvous.
"""

from tools.fake_gpu.device import GPU, fake_gpu, rank_among
from tools.fake_gpu.watch import Watch

__all__ = ["GPU", "Watch", "fake_gpu", "rank_among"]
