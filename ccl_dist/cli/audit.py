"""`ccl audit`: measure the fairness of any model's predictions or embeddings."""

import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option, Typer

from ccl_dist.cli.arguments import AsJson, Decimal, Encoding, keys_as_flags, print_json
from ccl_dist.core.console import log, show_log
from ccl_dist.core.errors import UserError
from ccl_dist.core.outputs import refuse_overwriting

if TYPE_CHECKING:  # it loads pandas, which `ccl --help` should not wait for
    from ccl_dist.tables.table import Table

commands = Typer()
UNMET = 3
"""The exit status if a `--require` rule is not met. The statuses 1 and 2 mean that no audit was made."""


@commands.command()
def audit(
    table: Annotated[Path, Argument(help="A table, such as a CSV, Excel or Parquet file.")],
    group: Annotated[
        list[str], Option(help="The column of groups, or a rule such as 'age>25'. Repeat it for intersections.")
    ],
    label: Annotated[str | None, Option(help="The column of true classes, or a rule such as 'days>30'.")] = None,
    prediction: Annotated[
        list[str] | None,
        Option(help="The column of predictions, or a rule such as 'p>0.5'. Repeat it to compare models."),
    ] = None,
    embeddings: Annotated[Path | None, Option(help="A .npy file with one embedding for each row of the table.")] = None,
    positive: Annotated[str | None, Option(help="The positive class.")] = None,
    score: Annotated[
        list[str] | None, Option(help="The column of a prediction's scores, for the ROC curve's area and calibration.")
    ] = None,
    ids: Annotated[
        str | None, Option("--id", help="The column of ids. Rows with one id are resampled together.")
    ] = None,
    weight: Annotated[str | None, Option(help="The column of sampling weights.")] = None,
    reference: Annotated[
        str | None, Option(help="The group that impact ratios divide by. Default: the one that is best off.")
    ] = None,
    require: Annotated[
        list[str] | None,
        Option(
            help=f"A rule such as 'impact_ratio>=0.8' or 'dp.high<=0.1'. If it is not met, the exit status is {UNMET}."
        ),
    ] = None,
    out: Annotated[Path | None, Option(help="A .html file to write the audit to.")] = None,
    drop_missing: Annotated[bool, Option("--drop-missing", help="Leave incomplete rows out, and count them.")] = False,
    missing: Annotated[list[str] | None, Option(help="A cell value that means missing, such as -999.")] = None,
    not_missing: Annotated[
        list[str] | None, Option(help="A cell value, such as NA, that does not mean missing.")
    ] = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    worksheet: Annotated[str | None, Option(help="The worksheet to read from an Excel file.")] = None,
    file_column: Annotated[
        str | None, Option(help="The column that names the images, if the embeddings are of images.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure the fairness of any predictions or embeddings.

    It gives the accuracy, the gaps and the impact ratios, with intervals.
    """
    from ccl_dist.metrics.audit import AuditSpec, audit_table
    from ccl_dist.metrics.comparison import Requirement
    from ccl_dist.tables.reading import read_table

    show_log(to_stderr=True)
    requirements = [Requirement.parse(rule) for rule in require or ()]
    files = [table, embeddings] if embeddings else [table]
    if out:
        _refuse_unfit_page(out, files)
    predictions = list(dict.fromkeys(prediction or ()))
    spec = AuditSpec(
        groups=group,
        label=label,
        predictions=predictions,
        scores=score or [],
        ids=ids,
        weight=weight,
        positive=positive,
        reference=reference,
        drop_missing=drop_missing,
    )
    conventions = {"missing": missing, "not_missing": not_missing, "decimal": decimal}
    with keys_as_flags():
        rows = read_table(table, expected=spec.columns, worksheet=worksheet, encoding=encoding).read_with(**conventions)
        for note in rows.notes:
            log.info("Note: %s", note)
        vectors = inputs = None
        if embeddings:
            vectors, inputs = _read_embeddings(embeddings, rows, spec.columns, file_column)
        result = audit_table(rows, spec, embeddings=vectors, inputs=inputs)

    checks = [check for requirement in requirements for check in result.check(requirement)]
    if as_json:
        print_json(result.to_dict() | ({"requirements": checks} if checks else {}))
    else:
        print(result)
    if out:
        from ccl_dist.report.audit import write_page

        settings = asdict(spec) | conventions | {"worksheet": worksheet, "encoding": rows.encoding}
        write_page(result, checks, files, settings, out)
        log.info("Wrote %s", out)
    for check in checks:
        outcome = "met" if check["met"] else "NOT MET"
        value = "undefined" if check["value"] is None else f"{check['value']:.4f}"
        print(f"{outcome}: {check['rule']} for {check['prediction']} ({value})", file=sys.stderr)
    if not all(check["met"] for check in checks):
        raise Exit(UNMET)


def _refuse_unfit_page(out: Path, inputs: list[Path]) -> None:
    """Refuse an `--out` that names no HTML file, or that would replace a file that is not ours."""
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UserError(f"--out {out} must name a file that ends in .html.", code="output-format")
    from ccl_dist.report.style import is_our_page

    refuse_overwriting(out, is_our_page, inputs)


def _read_embeddings(
    path: Path, rows: "Table", named: list[str], file_column: str | None
) -> tuple[Any, "Table | None"]:
    """Return the embeddings [rows, dim] in the table's order, and the table of the inputs that they were made from.

    `path` is the .npy file, and `named` are the columns and rules that the flags name. The inputs are taken to be all
    other columns of `rows`. Embeddings that are matched to the rows by name, as those of images are, have no such
    table. `file_column` is the column of those names, if the user has chosen one.
    """
    from ccl_dist.core.arrays import open_array
    from ccl_dist.data.image_names import match_rows
    from ccl_dist.tables.targets import parse_targets

    used = {target.column for target in parse_targets(rows, named, "named in a flag")}  # a rule's column too
    vectors = open_array(path)
    order = match_rows(path, len(vectors), rows, file_column)  # each row's place among the vectors; None if in order
    if order is not None:
        return vectors[order], None
    others = tuple(column for column in rows.columns if column not in used)
    inputs = replace(rows, columns=others) if others else None
    return vectors, inputs
