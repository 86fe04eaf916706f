"""Draw the GPU's table of docs/performance.md, which is the only copy of its figures. This needs no GPU."""

import json
import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
CHART = PAGE.with_name("gpu_ratios.png")


def read_ratios():
    section = PAGE.read_text("utf-8").split("\n## GPU\n")[1].split("\n## ")[0]
    return {name: float(ratio) for name, ratio in re.findall(r"^\| (.*?) \|.* ([\d.]+) \|$", section, re.MULTILINE)}


def draw(ratios):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7, 1.2 + 0.3 * len(ratios)), layout="constrained")
    axes.barh(list(ratios), [x - 1 for x in ratios.values()], left=1, height=0.6, color="tab:blue")
    axes.axvline(1, color="gray", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.set_xlim(0.5, 4)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.set_title("The direct float32 convolution on an H200, at commit e2dec52", fontsize=10)
    axes.set_xlabel("cuDNN's time over tex's; right of the line, tex is faster")
    figure.savefig(CHART, dpi=110, metadata={"Description": json.dumps(ratios)})  # by which a test sees it is current


if __name__ == "__main__":
    draw(read_ratios())
