"""The built wheel, used from outside the checkout."""

import os
import sys
from pathlib import Path

import pytest

from tests.helpers import ACCELERATE, ROOT, execute, read

# The wheel's copy comes first on the path, and FFCV is hidden, as it is without the extra.
SESSION = """
import sys
sys.modules["ffcv"] = None
import ccl_dist
from ccl_dist.cli import app
from ccl_dist.core.machine import spare_the_collector
spare_the_collector()
from ccl_dist.core.config_files import presets
print("from", ccl_dist.__file__, *presets())
for command in ("export run --out model", "sweep cluster-ablation config=demo-cluster seeds=1 --dry-run"):
    app(command.split(), standalone_mode=False)
"""


@pytest.mark.slow
def test_the_wheel_trains_reports_exports_and_sweeps(tmp_path):
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    execute(*pip, "install", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target=site", ROOT)
    assert Path("site/bin/ccl").is_file()
    assert Path("site/ccl_dist/py.typed").is_file()
    assert list(Path("site").glob("ccl_dist-*.dist-info/licenses/LICENSE"))

    outside = {"env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    quick = ["out=run", "train.max_steps=2", "data.loader=memmap", "eval.leakage=false"]
    assert "on 1 rank(s)" in execute(*ACCELERATE, "-m", "ccl_dist.train", *quick, **outside)
    assert read("run", "run.json")["provenance"]["command"].startswith(f"{tmp_path}/site/ccl_dist/train.py")
    assert "<h1>demo</h1>" in Path("run/report.html").read_text()

    output = execute(sys.executable, "-c", SESSION, **outside)
    assert f"from {tmp_path}/site/ccl_dist" in output
    assert all(f" {preset.stem}" in output for preset in (ROOT / "configs").glob("*.yaml"))
    assert "7 of 7 points would start" in output
    assert "Model card" in Path("model/README.md").read_text()
