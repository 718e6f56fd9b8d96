"""Writing a report: one self-contained HTML page, one PDF, or a PNG for each figure."""

import base64
import functools
import io
import operator
import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from mpifgm.errors import Refusal
from mpifgm.records.reader import Run
from mpifgm.report import figures
from mpifgm.report.summary import RESULTS, differing_keys, headline, in_plain_words, results, shown, table_of_sites

_DPI = 130


def write_report(runs: Sequence[Run], out: Path) -> list[Path]:
    form = out.suffix.lower()
    if form not in (".html", ".pdf", ".png"):
        raise Refusal(f"--out should end in .html, .pdf or .png, not {out.name!r}.")
    summaries = [run.summary() for run in runs]
    with matplotlib.rc_context(figures.STYLE):
        drawn = list(figures.of_one_run(runs[0]) if len(runs) == 1 else figures.of_many_runs(runs, summaries))
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            if form == ".html":
                out.write_text(_page(summaries, drawn), "utf-8")
            elif form == ".pdf":
                with PdfPages(out) as pdf:
                    for _, figure in drawn:
                        pdf.savefig(figure)
            else:
                return [_write_png(title, figure, out) for title, figure in drawn]
        except OSError as error:
            raise Refusal(f"Cannot write {out} ({error.strerror}). Choose another --out.") from error
    return [out]


def _write_png(title: str, figure: Figure, out: Path) -> Path:
    words = re.findall(r"[a-z0-9]+", title.partition("(")[0].lower().replace("ψ", "psi").replace("'", ""))
    path = out.with_stem("-".join([out.stem, *words]))
    figure.savefig(path, dpi=_DPI)
    return path


def _page(summaries: Sequence[dict[str, Any]], drawn: Sequence[figures.Named]) -> str:
    template = jinja2.Template((resources.files("mpifgm.report") / "page.html").read_text("utf-8"), autoescape=True)
    images = [(name, _base64(figure)) for name, figure in drawn]
    unfinished = sum(summary["status"] != "finished" for summary in summaries)
    warnings = list(dict.fromkeys(warning for summary in summaries for warning in summary["warnings"]))
    render = functools.partial(template.render, images=images, unfinished=unfinished, warnings=warnings)
    if len(summaries) > 1:
        settings = differing_keys(summaries)
        columns = [*settings[0], "status", *RESULTS, "path"]
        rows = [[shown(key, own[key]) for key in columns] for own in map(operator.or_, settings, summaries)]
        return render(title=f"{len(summaries)} runs", columns=columns, rows=rows)
    (one,) = summaries
    rows = [[in_plain_words(field), shown(field, value)] for field, value in results(one) if field != "path"]
    site_heads, site_rows = table_of_sites(one["by_site"])
    return render(title=one["path"], headline=headline(one), rows=rows, site_heads=site_heads, site_rows=site_rows)


def _base64(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=_DPI)
    return base64.b64encode(buffer.getvalue()).decode()
