"""Submit a sweep to SLURM. It is `ccl sweep` as a script, to copy and adapt.

python launch/submit.py SWEEP.yaml [key=value ...] [--local] [--dry-run]
"""

import sys

from ccl_dist.cli import main

if __name__ == "__main__":
    main(["sweep", *sys.argv[1:]])
