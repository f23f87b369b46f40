"""The report as one HTML file that needs no network."""

import importlib.util
import os
from importlib import resources

from polarmesh import __version__
from polarmesh.errors import BackendUnavailableError
from polarmesh.monitor.analysis.figures import MIXED, JobFigures
from polarmesh.monitor.files import replacing
from polarmesh.monitor.notices import printable
from polarmesh.monitor.recording.model import Recording
from polarmesh.monitor.report import tables
from polarmesh.monitor.report.timelines import timelines

# The extra's packages, since naming polarmesh sends some installers to an index that lacks it.
INSTALL_COMMAND = 'pip install "plotly>=6" "Jinja2>=3.1"'
_MOST_REGIONS = 200
_ASSETS = ("page.html", "page.css", "lines.js", "figures.js", "page.js")


def is_installed() -> bool:
    """Whether the extra `report` is there."""
    return all(importlib.util.find_spec(name) for name in ("plotly", "jinja2"))


def check_installed() -> None:
    """Raise BackendUnavailableError, with the command that cures it, unless `is_installed`."""
    if not is_installed():
        raise BackendUnavailableError(
            f"the page needs plotly and Jinja2; install them with: {INSTALL_COMMAND}"
        )


def write_page(
    recording: Recording,
    file: str | os.PathLike[str],
    summary: JobFigures,
    headline: dict[str, str] | None = None,
) -> None:
    """Replace `file` with the page. `headline` has more figures for its top, by caption."""
    check_installed()
    import jinja2
    from plotly.offline import get_plotlyjs

    assets = resources.files("polarmesh.monitor.report") / "assets"
    template, style, *scripts = ((assets / name).read_text(encoding="utf-8") for name in _ASSETS)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    given = [(caption, figure, "") for caption, figure in (headline or {}).items()]
    html = environment.from_string(template).render(
        title=printable(summary.title),
        overview=tables.overview(summary),
        cards=[*given, *_cards(summary)],
        findings=tables.findings(summary),
        notes=map(printable, summary.notes),
        devices=tables.device_table(summary),
        regions=tables.region_table(summary, _MOST_REGIONS),
        data=timelines(recording) | {"rows": tables.faulty_first(summary)},
        version=__version__,
        style=style,
        script="\n".join(scripts),
        plotly=get_plotlyjs(),
    )
    with replacing(file) as stream:
        stream.write(html)


def _cards(summary: JobFigures) -> list[tuple[str, str, str]]:
    """The job's figures, each as its caption, its value and a remark."""
    job = summary.job
    energy, source, mean, peak, busy, memory, _ = tables.cells(job)
    kind = "GPU" if any(d.identification.startswith("gpu") for d in summary.devices) else "CPU"
    sources = {"counter": "from counters", "integrated": "integrated from power"}
    sources[MIXED] = f"{tables.joules(job.integrated_joules or 0)} of it integrated"
    cards = [
        ("Time", tables.duration(job.seconds), ""),
        ("Energy", energy, sources.get(source, "not measured")),
    ]
    measured = [
        ("Mean power", mean, f"peak {peak}"),
        ("Utilisation", busy, f"mean of the {kind}s"),
        ("Peak memory", memory, f"on one {'GPU' if kind == 'GPU' else 'host'}"),
    ]
    return cards + [card for card in measured if card[1] != tables.UNKNOWN]
