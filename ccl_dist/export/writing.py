"""An export: the model's files, its measured figures and a model card. It holds no row of the data."""

import shutil
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from ccl_dist.errors import UserError
from ccl_dist.evaluation.figures import run_summary
from ccl_dist.export.bundle import DESCRIPTION, Bundle
from ccl_dist.runs import RunFolder
from ccl_dist.storage import atomic, write_text


def export(run_path: Path, out: Path) -> None:
    run, bundle = RunFolder.finished_at(run_path), Bundle.read(run_path)
    is_export = (out / DESCRIPTION).is_file() and not RunFolder(out).exists()
    if out.exists() and not is_export and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} is neither empty nor an earlier export. Choose another --out.")
    for name in (*bundle.description.weight_files, DESCRIPTION, "metrics.json"):
        with atomic(out / name) as scratch:
            shutil.copyfile(run.path / name, scratch)
    environment = Environment(loader=PackageLoader("ccl_dist.export", "."), undefined=StrictUndefined, trim_blocks=True)
    card = environment.get_template("model_card.md.j2").render(
        config=run.config(),
        model=bundle.description,
        dim=bundle.encoder.dim,
        data=run.read("data.json"),
        metrics=(metrics := run.read("metrics.json")),
        figures=run_summary(metrics),
        made=run.status()["provenance"],
    )
    write_text(out / "README.md", card)
