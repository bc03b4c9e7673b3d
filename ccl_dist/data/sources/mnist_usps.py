"""The training splits of MNIST and USPS. The group is where a digit comes from."""

from ccl_dist.config import DataConfig
from ccl_dist.data.sources.digits import digit_records, read_mnist, read_usps
from ccl_dist.data.sources.records import Records


def read(data: DataConfig) -> Records:
    return digit_records("MNIST-USPS", {"MNIST": read_mnist(data), "USPS": read_usps(data)})
