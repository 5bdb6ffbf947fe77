"""Times a training step of Stagewise with default settings, beside torch's 1F1B, FSDP2 and DeepSpeed, on two ranks.

    python -m benchmarks.step [--cases full chat small memory link] [--rounds 5] [--chart FILE.svg]

DeepSpeed takes part if it is installed, and a chart needs matplotlib. The case `link` puts the ranks on two hosts of
network namespaces with 1 Gbit/s between them, which needs root and iproute2.
"""

import argparse
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from scripts.nightly.hosts import INTERFACE, Network

CASES = ("full", "chat", "small", "memory", "link")
RANKS, OURS = 2, "Stagewise"

Results = dict[str, dict[str, list[list[float]]]]
"""By case and contender, for each round: seconds, bytes sent, the last stage's bytes above its state, and the loss."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds, after one to warm up")
    parser.add_argument("--chart", type=Path, help="draw the cases of speed")
    parser.add_argument("--as-rank-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank_in:
        _run_rank(options.as_rank_in, options.cases, options.rounds)
        return
    results: Results = {}
    for together in (CASES[:3], ["memory"], ["link"]):
        if cases := [case for case in together if case in options.cases]:
            results |= _launch(cases, options.rounds)
    print(_table(results))
    if options.chart:
        _draw(results, options.chart)


def _launch(cases: list[str], rounds: int) -> Results:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.step", "--as-rank-in", folder, f"--rounds={rounds}", "--cases"]
        if cases != ["link"]:
            _wait_for_ranks([[*command, *cases]] * RANKS, "lo")
        else:
            with Network(Path(folder)) as network:
                hosts = [network.add_host(f"host{rank}") for rank in range(RANKS)]
                for host in hosts:
                    host.limit_rate("1gbit")
                _wait_for_ranks([host.command(*command, *cases) for host in hosts], INTERFACE)
        return json.loads(Path(folder, "results.json").read_text())


def _wait_for_ranks(commands: list[list[str]], interface: str) -> None:
    shared = {
        "WORLD_SIZE": RANKS,
        "GLOO_SOCKET_IFNAME": interface,
        "OMP_NUM_THREADS": (os.cpu_count() or RANKS) // RANKS,
    }
    ranks = []
    for rank, command in enumerate(commands):
        variables = {name: str(value) for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        ranks.append(subprocess.Popen(command, env=os.environ | variables, stdout=sys.stderr))
    if any([rank.wait() for rank in ranks]):  # noqa: C419
        sys.exit("A rank failed.")


def _run_rank(folder: Path, names: list[str], rounds: int) -> None:
    import torch.distributed as dist

    sys.path.append(str(Path(__file__).parent))
    from step_benchmark import cases

    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=RANKS)
    gc.freeze()
    gc.disable()  # As torchtitan's trainer does. A full collection would land on a random contender.
    results: dict[str, Any] = {}
    best_cuts: dict[int, int] = {}
    for name in names:
        results |= (finished := cases.run(name, rounds, best_cuts))
        if rank == 0:
            print(_table(finished), flush=True)
    if rank == 0:
        (folder / "results.json").write_text(json.dumps(results))
    dist.destroy_process_group()


def _table(results: Results) -> str:
    lines = ["| Case | Contender | Median, s | Range, s | Time over Stagewise's | Other |", "|---" * 6 + "|"]
    for case, contenders in results.items():
        ours = statistics.median(sample[0] for sample in contenders[OURS])
        for name, samples in contenders.items():
            times, sent, extra, _ = zip(*samples, strict=True)
            median, other = statistics.median(times), ""
            if "Gbit" in case:
                other = f"{statistics.median(sent) / 1e6:.0f} MB sent"
            elif "128,256" in case:
                other = f"{max(extra) / 1e6:.0f} MB above the last stage's state"
            figures = f"{median:.2f} | {min(times):.2f}-{max(times):.2f} | {median / ours:.2f} | {other}"
            lines.append(f"| {case if name == OURS else ''} | {name} | {figures} |")
    return "\n".join(lines)


def _draw(results: Results, path: Path) -> None:
    from matplotlib import pyplot

    timed = {case: contenders for case, contenders in results.items() if "128,256" not in case}
    heights = [len(contenders) for contenders in timed.values()]
    size = 7.5, 0.22 * sum(heights) + 0.4 * len(heights) + 0.5
    pyplot.rcParams.update(
        {"svg.fonttype": "none", "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
    )
    figure, axes = pyplot.subplots(len(timed), sharex=True, squeeze=False, height_ratios=heights, figsize=size)
    for plot, (case, contenders) in zip(axes[:, 0], timed.items(), strict=True):
        for name, samples in reversed(contenders.items()):
            times = [sample[0] for sample in samples]
            median = statistics.median(times)
            spread = [[median - min(times)], [max(times) - median]]
            bars = plot.barh(name, median, xerr=spread, color="#d9480f" if name == OURS else "#adb5bd")
            plot.bar_label(bars, [f"{median:.2f}"], padding=4)
        plot.set_title(case, loc="left", fontweight="bold", fontsize=9)
    axes[-1, 0].set_xlabel("Seconds for a step: median and range")
    axes[-1, 0].margins(x=0.1)
    figure.tight_layout()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
