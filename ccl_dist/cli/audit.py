"""`ccl audit`."""

import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from ccl_dist.cli.arguments import AsJson, Decimal, Encoding, keys_as_flags, print_json
from ccl_dist.core.console import log, show_log
from ccl_dist.core.errors import UserError
from ccl_dist.core.outputs import refuse_overwriting

commands = Typer()
UNMET = 3
"""The exit status if a rule is not met. 1 and 2 mean that there is no audit."""


@commands.command()
def audit(
    table: Annotated[Path, Argument(help="A table, such as a CSV, Excel or Parquet file.")],
    group: Annotated[list[str], Option(help="A column or a rule such as 'age>25'. Repeat it for intersections.")],
    label: Annotated[str | None, Option(help="The column of true classes, or a rule.")] = None,
    prediction: Annotated[
        list[str] | None, Option(help="A column, or a rule such as 'p>0.5'. Repeat it to compare.")
    ] = None,
    embeddings: Annotated[Path | None, Option(help="A .npy file with one row for each of the table's.")] = None,
    positive: Annotated[str | None, Option(help="The positive class.")] = None,
    score: Annotated[list[str] | None, Option(help="Each prediction's scores, for AUC and calibration.")] = None,
    ids: Annotated[str | None, Option("--id", help="Rows that share this column are resampled together.")] = None,
    weight: Annotated[str | None, Option(help="The column of sampling weights.")] = None,
    reference: Annotated[str | None, Option(help="The group for impact ratios. Default: the best off.")] = None,
    require: Annotated[
        list[str] | None, Option(help=f"Such as 'impact_ratio>=0.8'. If unmet, exit with {UNMET}.")
    ] = None,
    out: Annotated[Path | None, Option(help="A .html file to write the audit to.")] = None,
    drop_missing: Annotated[bool, Option("--drop-missing", help="Leave incomplete rows out, with a count.")] = False,
    missing: Annotated[list[str] | None, Option(help="A value that means missing.")] = None,
    not_missing: Annotated[list[str] | None, Option(help="A value, such as NA, that is real.")] = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    worksheet: Annotated[str | None, Option(help="The worksheet of an Excel file.")] = None,
    file_column: Annotated[str | None, Option(help="For the embeddings of images: the column of names.")] = None,
    as_json: AsJson = False,
) -> None:
    """Accuracy, fairness gaps and impact ratios, with intervals, of anyone's predictions or embeddings."""
    from ccl_dist.data.image_names import match_rows
    from ccl_dist.metrics.audit import AuditSpec, audit_table
    from ccl_dist.metrics.comparison import Requirement
    from ccl_dist.tables.frames import open_array
    from ccl_dist.tables.reading import read_table
    from ccl_dist.tables.targets import parse_targets

    show_log(to_stderr=True)
    requirements = [Requirement.parse(rule) for rule in require or ()]
    if out and (out.suffix.lower() not in (".html", ".htm") or out.is_dir()):
        raise UserError(f"--out {out} must name a file that ends in .html.", code="output-format")
    if out:
        from ccl_dist.report.style import is_our_page

        refuse_overwriting(out, is_our_page, [table, embeddings])
    predictions = list(dict.fromkeys(prediction or ()))
    scores = (score or [])[-1:] if len(predictions) == 1 else score or []
    spec = AuditSpec(group, label, predictions, scores, ids, weight, positive, reference, drop_missing)
    reading = {"missing": missing, "not_missing": not_missing, "decimal": decimal}
    with keys_as_flags():
        rows = read_table(table, spec.columns, worksheet, encoding).read_with(**reading)
        for note in rows.notes:
            log.info("Note: %s", note)
        vectors = inputs = None
        if embeddings:
            used = {target.column for target in parse_targets(rows, spec.columns, "named in a flag")}
            vectors = open_array(embeddings)
            if (order := match_rows(embeddings, len(vectors), rows, file_column)) is not None:
                vectors = vectors[order]
            elif others := tuple(column for column in rows.columns if column not in used):
                inputs = replace(rows, columns=others)
        result = audit_table(rows, spec, vectors, inputs)

    checks = [check for requirement in requirements for check in result.check(requirement)]
    if as_json:
        print_json(result.to_dict() | ({"requirements": checks} if checks else {}))
    else:
        print(result)
    if out:
        from ccl_dist.report.audit import write_page

        settings = asdict(spec) | reading | {"worksheet": worksheet, "encoding": rows.encoding}
        write_page(result, checks, [table, *filter(None, [embeddings])], settings, out)
        log.info("Wrote %s", out)
    for check in checks:
        value = "undefined" if check["value"] is None else f"{check['value']:.4f}"
        print(
            f"{'met' if check['met'] else 'NOT MET'}: {check['rule']} for {check['prediction']} ({value})",
            file=sys.stderr,
        )
    if not all(check["met"] for check in checks):
        raise Exit(UNMET)
