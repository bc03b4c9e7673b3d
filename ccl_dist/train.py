"""`ccl train` as a script, for launchers: accelerate launch ccl_dist/train.py [CONFIG] [key=value ...]"""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Python puts a script's folder first on its path. There, our `data` or `tables` would hide other libraries.
    if sys.path and Path(sys.path[0]).resolve() == Path(__file__).resolve().parent:
        sys.path[0] = str(Path(__file__).resolve().parents[1])
    from ccl_dist.cli import main

    main(["train", *sys.argv[1:]])
