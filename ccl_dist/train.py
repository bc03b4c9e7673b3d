"""Train, then evaluate: accelerate launch ccl_dist/train.py [CONFIG] [key=value ...]"""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Started by path, Python puts this folder first, where our `data` and `distributed` would hide others'.
    if sys.path and Path(sys.path[0]).resolve() == Path(__file__).resolve().parent:
        sys.path[0] = str(Path(__file__).resolve().parents[1])
    from ccl_dist.cli import main

    main(["train", *sys.argv[1:]])
