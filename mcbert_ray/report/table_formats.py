"""A table of scores as console text, Markdown, LaTeX and CSV. Every format escapes user-defined names."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions
from rich.table import Table
from rich.text import Text

from mcbert_ray.analysis.dataframes import serialize_csv
from mcbert_ray.report.formatting import INCOMPLETE_MARKER, UNHEALTHY_MARKER, escape_markdown

_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row's closing \\, LaTeX would parse [ or * as an option of that command
    "*": "{*}",
}


@dataclass(frozen=True)
class TableCell:
    score: float = math.nan
    confidence_interval: tuple[float, float] = (math.nan, math.nan)
    is_best: bool = False
    is_incomplete: bool = False
    is_unhealthy: bool = False
    missing_text: str = "-"  # shown if `score` is NaN

    def format_margins(self) -> str:
        lower_margin = f"{self.score - self.confidence_interval[0]:z.2f}"
        upper_margin = f"{self.confidence_interval[1] - self.score:z.2f}"
        return f"±{upper_margin}" if lower_margin == upper_margin else f"-{lower_margin} +{upper_margin}"

    def __str__(self) -> str:
        markers = UNHEALTHY_MARKER * self.is_unhealthy + INCOMPLETE_MARKER * self.is_incomplete
        return self.missing_text if math.isnan(self.score) else f"{self.score:z.2f}{markers}"


@dataclass(frozen=True)
class TableRow:
    group_label: str
    model: str
    cells: list[TableCell]
    is_from_paper: bool = False
    is_majority_baseline: bool = False  # if True, `model` is a row label, not a model name


@dataclass(frozen=True)
class DisplayTable:
    """A table with a group column, a model column, and then one score per entry of `score_columns`."""

    title: str
    group_column: str
    score_columns: list[str]
    rows: list[TableRow]

    @property
    def column_names(self) -> list[str]:
        return [self.group_column, "model", *self.score_columns]

    def to_markdown(self) -> str:
        header = [escape_markdown(name) for name in self.column_names]
        alignments = [":--", ":--", *["--:"] * len(self.score_columns)]
        body_rows = [
            [
                escape_markdown(row.group_label),
                escape_markdown(row.model),
                *(f"**{cell}**" if cell.is_best else str(cell) for cell in row.cells),
            ]
            for row in self.rows
        ]
        lines = [f"| {' | '.join(fields)} |" for fields in (header, alignments, *body_rows)]
        return "\n".join([escape_markdown(self.title), "", *lines, ""])

    def to_latex(self) -> str:
        lines = [
            r"% \usepackage{booktabs}",
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_escape_latex(self.title)}}}",
            rf"\begin{{tabular}}{{ll{'r' * len(self.score_columns)}}}",
            r"\toprule",
            " & ".join(map(_escape_latex, self.column_names)) + r" \\",
        ]
        for index, row in enumerate(self.rows):
            if not index or row.group_label != self.rows[index - 1].group_label:
                lines.append(r"\midrule")
            scores = [rf"\textbf{{{cell}}}" if cell.is_best else str(cell) for cell in row.cells]
            lines.append(
                " & ".join([_escape_latex(row.group_label), _escape_latex(row.model), *scores]) + r" \\"
            )
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])

    def to_csv(self) -> bytes:
        """Return the table as CSV. The last column, `unhealthy`, names the row's unhealthy score columns."""
        records = []
        for row in self.rows:
            scores = (round(cell.score, 2) + 0.0 for cell in row.cells)  # adding 0.0 converts -0.0 to 0.0
            unhealthy_columns = (
                name for name, cell in zip(self.score_columns, row.cells, strict=True) if cell.is_unhealthy
            )
            records.append([row.group_label, row.model, *scores, "; ".join(unhealthy_columns)])
        return serialize_csv(pd.DataFrame(records, columns=[*self.column_names, "unhealthy"]))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text | Table]:
        """Yield the title, then the score columns split into tables that each fit the terminal's width."""
        body_rows = [[row.group_label, row.model, *map(str, row.cells)] for row in self.rows]
        widths = [
            2 + max(map(cell_len, column)) for column in zip(self.column_names, *body_rows, strict=True)
        ]
        label_width, score_widths = sum(widths[:2]), widths[2:]
        max_width = options.max_width if console.is_terminal else math.inf

        def compute_width(column_indices: list[int]) -> int:
            return label_width + sum(score_widths[index] for index in column_indices)

        column_groups: list[list[int]] = []
        for index in range(len(self.score_columns)):
            if not column_groups or compute_width([*column_groups[-1], index]) > max_width:
                column_groups.append([])
            column_groups[-1].append(index)
        yield Text(self.title, style="bold")
        for column_indices in column_groups:
            yield self._build_rich_table(column_indices, compute_width(column_indices))

    def _build_rich_table(self, column_indices: list[int], width: int) -> Table:
        table = Table(self.group_column, "model", box=None, width=width, padding=(0, 2, 0, 0))
        for index in column_indices:
            table.add_column(Text(self.score_columns[index]), justify="right")
        for row in self.rows:
            cells = [row.cells[index] for index in column_indices]
            scores = [Text(str(cell), style="bold" if cell.is_best else "") for cell in cells]
            table.add_row(Text(row.group_label), Text(row.model), *scores)
        return table


def _escape_latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX_ESCAPES))
