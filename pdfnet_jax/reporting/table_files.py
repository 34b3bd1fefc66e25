"""The content of the table files that `pdfnet evaluate` and `pdfnet ablate` write."""

import json

from pdfnet_jax.reporting import tables
from pdfnet_jax.reporting.comparison import Comparison
from pdfnet_jax.reporting.latex import to_latex
from pdfnet_jax.reporting.result_files import format_csv_result, format_markdown_result


def format_table_file(comparison: Comparison, output_type: str) -> str:
    """Format `comparison` as the `output_type` json, csv, markdown, latex or per_image."""
    match output_type:
        case "json":
            return json.dumps(tables.build_json_records(comparison), indent=2)
        case "csv":
            return format_csv_result(tables.build_csv_table(comparison), output_type)
        case "markdown":
            table = tables.build_main_table(comparison, include_intervals=True)
            attribute_rows = tables.build_attribute_rows(comparison)
            return format_markdown_result([*table, *attribute_rows], comparison.protocol)
        case "latex":
            return to_latex(comparison)
        case _:
            return format_csv_result(tables.build_per_image_table(comparison), output_type)
