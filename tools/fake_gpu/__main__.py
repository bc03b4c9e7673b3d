"""Count what one training step does on one of many GPUs, without any GPU and on made-up data.

python -m tools.fake_gpu PRESET [KEY=VALUE ...] [--ranks N] [--rows N] [--json]
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from ccl_dist.core.console import quiet
from ccl_dist.core.errors import UserError
from tools.fake_gpu.trace import on_made_up_data, tracing


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.fake_gpu", description=__doc__)
    parser.add_argument("preset", metavar="PRESET")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--rows", type=int, help="those of a batch that falls short; default: train.batch_size")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_intermixed_args()
    if arguments.ranks < 1:
        parser.error("--ranks must be 1 or more")

    try:
        with TemporaryDirectory() as folder, quiet():
            config = on_made_up_data(arguments.preset, arguments.overrides, Path(folder))
            precision = "bf16" if config.train.precision == "auto" else config.train.precision
            with tracing(config) as tracer:
                counts = asdict(tracer.counts(arguments.ranks, precision, arguments.rows))
                counts["plain_operations"] = tracer.plain_operations(arguments.ranks, precision)
                policy = tracer.components.describe_norm(arguments.ranks)
    except UserError as error:
        parser.error(str(error))
    if arguments.json:
        print(json.dumps(counts))
        return
    for name, count in counts.items():
        print(f"{name:<18}{count:>12,}")
    print(policy)


if __name__ == "__main__":
    main()
