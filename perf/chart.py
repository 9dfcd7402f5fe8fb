"""Formats the round time of each system as an SVG bar chart."""

from html import escape

from perf.cases import WORKLOADS
from perf.report import format_number, get_environment
from perf.session import SYSTEMS, Session
from perf.workload import Workload

WIDTH, MARGIN, BAR_X, MAX_BAR_WIDTH, ROW_HEIGHT = 800, 28, 204, 400, 24
PEERS = {"flower", "flare"}
COLORS = {
    "tcp": "#afb8c1",
    "fedmq": "#0b5cd5",
    "checkpoints": "#7fb0f5",
    "python": "#7fb0f5",
    "flower": "#e08a2e",
    "flare": "#e08a2e",
}
STYLE = """
text { font-family: Helvetica, Arial, sans-serif; font-size: 13px; fill: #1f2328; }
.title { font-size: 19px; font-weight: bold; }
.strong { font-weight: bold; }
.muted { fill: #656d76; }
line, .card { stroke: #d8dee4; }
"""


def _format_text(x: float, y: float, text: str, css_class: str = "", anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y}" class="{css_class}" text-anchor="{anchor}">{text}</text>'


def _format_duration(seconds: float) -> str:
    return f"{format_number(seconds)} s" if seconds >= 1 else f"{format_number(seconds * 1000)} ms"


def _format_bar(y: int, system: str, round_times: dict[str, float]) -> list[str]:
    width = max(MAX_BAR_WIDTH * round_times[system] / max(round_times.values()), 1.5)
    label = _format_duration(round_times[system])
    if system in PEERS:
        ratio = format_number(round_times[system] / round_times["fedmq"])
        label += f'<tspan class="muted" dx="8">{ratio} × fedmq\'s</tspan>'
    css_class = {"fedmq": "strong", "tcp": "muted"}.get(system, "")
    return [
        _format_text(BAR_X - 12, y, SYSTEMS[system].title, css_class, anchor="end"),
        f'<rect x="{BAR_X}" y="{y - 13}" width="{width:.1f}" height="17" rx="2"'
        f' fill="{COLORS[system]}"/>',
        _format_text(BAR_X + width + 8, y, label, css_class),
    ]


def _get_round_times(session: Session, workload: Workload) -> dict[str, float]:
    return {
        system: result.seconds
        for system in COLORS
        if (result := session.measurements.get((workload, system))) and result.round_seconds
    }


def format_svg(session: Session) -> str:
    """Draws one panel, with its own linear scale, per workload that ran on fedmq and on a peer."""
    subtitle = "Download, upload and aggregation. Median time; lower is better."
    elements = [
        _format_text(MARGIN, 42, "One round of federated averaging", "title"),
        _format_text(MARGIN, 64, subtitle, "muted"),
    ]
    y = 64
    for workload in WORKLOADS.values():
        round_times = _get_round_times(session, workload)
        if "fedmq" not in round_times or PEERS.isdisjoint(round_times):
            continue
        elements.append(f'<line x1="{MARGIN}" x2="{WIDTH - MARGIN}" y1="{y + 18}" y2="{y + 18}"/>')
        y += 42
        heading = str(workload).replace(" ×", " sites ×", 1)
        elements.append(_format_text(MARGIN, y, heading, "strong"))
        for system in round_times:
            y += ROW_HEIGHT
            elements += _format_bar(y, system, round_times)

    footnotes = (
        "Plain TCP transfers the same bytes without encryption or aggregation. The others encrypt.",
        "Server and sites share {cores} cores of {processor}. Flower {flwr} and NVIDIA FLARE"
        " {nvflare}, tuned.".format_map(get_environment()),
    )
    y += 18
    for footnote in footnotes:
        y += 18
        elements.append(_format_text(MARGIN, y, escape(footnote), "muted"))
    height = y + MARGIN - 6
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"'
            f' viewBox="0 0 {WIDTH} {height}">',
            f"<style>{STYLE}</style>",
            f'<rect class="card" x=".5" y=".5" width="{WIDTH - 1}" height="{height - 1}" rx="8"'
            ' fill="white"/>',
            *elements,
            "</svg>\n",
        ]
    )
