"""Reads "ROUND ACCURACY" lines from stdin, and plots them as SVG with the published accuracy."""

import sys

PUBLISHED, DEVIATION = 88.09, 0.29
MIN_PERCENT, MAX_PERCENT, ROUND_COUNT = 80, 90, 50
LEFT, RIGHT, TOP, BOTTOM = 56, 620, 56, 300


def get_x(round_number):
    return round(LEFT + (RIGHT - LEFT) * round_number / ROUND_COUNT, 1)


def get_y(percent):
    return round(BOTTOM - (BOTTOM - TOP) * (percent - MIN_PERCENT) / (MAX_PERCENT - MIN_PERCENT), 1)


def format_text(x, y, content, anchor="middle", color="#1f2328"):
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{color}">{content}</text>'


def generate_svg(curve):
    best_round, best = max(curve.items(), key=lambda point: point[1])
    points = " ".join(
        f"{get_x(round_number)},{get_y(percent)}" for round_number, percent in curve.items()
    )
    band = f"M{LEFT} {get_y(PUBLISHED + DEVIATION)}H{RIGHT}V{get_y(PUBLISHED - DEVIATION)}H{LEFT}"
    yield '<svg xmlns="http://www.w3.org/2000/svg" width="800" height="350"'
    yield ' font-family="Helvetica, Arial, sans-serif" font-size="13">'
    yield '<rect width="800" height="350" fill="white"/>'
    yield format_text(LEFT, 30, "Test accuracy of FedAvg on Fashion-MNIST, Dirichlet 0.5", "start")
    for percent in range(MIN_PERCENT, MAX_PERCENT + 1, 2):
        yield f'<path d="M{LEFT} {get_y(percent)}H{RIGHT}" stroke="#d8dee4"/>'
        yield format_text(LEFT - 8, get_y(percent) + 4, f"{percent}%", "end")
    for round_number in range(0, ROUND_COUNT + 1, 10):
        yield format_text(get_x(round_number), BOTTOM + 18, round_number)
    yield format_text(get_x(ROUND_COUNT / 2), BOTTOM + 38, "Round")
    yield f'<path d="{band}" fill="#e08a2e" opacity=".3"/>'
    yield format_text(
        RIGHT + 8, get_y(PUBLISHED) + 4, f"Published: {PUBLISHED} ± {DEVIATION}", "start", "#a35b10"
    )
    yield f'<svg height="{BOTTOM}">'
    yield f'<polyline points="{points}" fill="none" stroke="#0b5cd5" stroke-width="2"/></svg>'
    yield f'<circle cx="{get_x(best_round)}" cy="{get_y(best)}" r="4" fill="#0b5cd5"/>'
    yield format_text(
        get_x(best_round), get_y(best) - 10, f"fedmq's best: {best:.2f}", color="#0b5cd5"
    )
    yield "</svg>"


if __name__ == "__main__":
    rows = (line.split() for line in sys.stdin)
    curve = {int(round_number): 100 * float(fraction) for round_number, fraction in rows}
    print(*generate_svg(curve), sep="\n")
