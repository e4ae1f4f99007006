"""Draws the README's chart from the figures that `render.py --json` wrote.

python benchmarks/chart.py figures.json docs/images/speed.svg
"""

import json
import sys
from pathlib import Path

BARS = {
    "cuda": ("rlx-splat", "#1f6feb"),
    "faster-gs": ("Faster-GS", "#8c959f"),
    "gsplat": ("gsplat 1.5.3", "#d0d7de"),
}
PANELS = {"forward_ms": "Forward, ms", "both_ms": "Forward and backward, ms"}
LEFT, PANEL, LONGEST, BAR, TOP = 70, 340, 280, 13, 54


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{words}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{BAR - 1}" fill="{colour}"/>'


def chart(rows: list[dict]) -> str:
    rows = [row for row in rows if row["renderer"] in BARS]
    workloads = list(dict.fromkeys(row["workload"] for row in rows))
    group = (len(BARS) + 1) * BAR
    parts = [text(8, TOP + k * group + 2 * BAR - 3, name) for k, name in enumerate(workloads)]
    for k, (label, colour) in enumerate(BARS.values()):
        parts += [bar(LEFT + 110 * k, 10, BAR, colour), text(LEFT + 110 * k + 18, 20, label)]
    for panel, (key, title) in enumerate(PANELS.items()):
        x, scale = LEFT + panel * PANEL, LONGEST / max(row[key] for row in rows)
        parts.append(text(x, TOP - 8, title, 'font-weight="bold"'))
        for row in rows:
            y = TOP + workloads.index(row["workload"]) * group
            y += list(BARS).index(row["renderer"]) * BAR
            parts.append(bar(x, y, row[key] * scale, BARS[row["renderer"]][1]))
            parts.append(text(x + row[key] * scale + 4, y + BAR - 3, f"{row[key]:.2f}"))
    size = f'width="{LEFT + len(PANELS) * PANEL}" height="{TOP + len(workloads) * group}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(chart(json.loads(Path(sys.argv[1]).read_text())))
