"""The time from a node's death to the next finished step, by phase, with the default model. It needs root.

    python -m benchmarks.recovery

Four stages run on four hosts in network namespaces, with a snapshot every two steps. A node dies, and the job goes on
as three stages, or as four with a spare node whose disk is empty.
"""

import argparse
import itertools
import signal
import statistics
import tempfile
import time
from pathlib import Path

from scripts.nightly.lost_nodes.jobs import SNAPSHOT_STEPS, Job, job_on_hosts, power_off

TARGET_SECONDS = 15
PHASES = ("Noticing", "Regrouping", "Building", "Resuming", "First step")
NOTICED = "LostRankError|Traceback|Lost node"


def one_death(job: Job, has_spare: bool, loses_power: bool) -> list[float]:
    """The seconds of each phase. A phase ends when the last rank has finished it."""
    running = [launcher for launcher in job.launchers if launcher.status() is None]
    since = time.time()
    running += [job.start() for _ in range(4 - len(running))]
    job.wait_for_steps(4, SNAPSHOT_STEPS + 1, 0 if has_spare else since)
    if has_spare:
        spare = job.start()
        job.wait_for("word from the spare node", lambda: spare.said("Running on"))
    died = time.time()
    if loses_power:
        power_off(running[1].host)
    else:
        running[1].host.signal_all(signal.SIGKILL)
    step = job.wait_for_steps(4 if has_spare else 3, 1, died)
    moments = [died, min(filter(None, (launcher.said(NOTICED, died) for launcher in running)))]
    for kind in ("started", "built", "resumed"):
        moments.append(max(record["time"] for record in job.records(kind) if record["round"] == step["round"]))
    return [after - before for before, after in itertools.pairwise([*moments, step["time"]])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--timeout", type=int, default=10, help="comm.train_timeout_seconds")
    arguments = parser.parse_args()
    print(f"| The node | The job | {' | '.join(PHASES)} | Once noticed | Its worst |\n{'|---' * (len(PHASES) + 4)}|")
    worst = 0.0
    for has_spare, loses_power in ((False, False), (False, True), (True, False)):
        training = "--parallelism.pipeline_parallel_degree 4"
        with (
            tempfile.TemporaryDirectory() as folder,
            job_on_hosts(Path(folder), "3:4", training, timeout=arguments.timeout) as job,
        ):
            deaths = [one_death(job, has_spare, loses_power) for _ in range(arguments.repeats)]
        totals = [sum(phases[1:]) for phases in deaths]
        seconds = [*map(statistics.median, zip(*deaths, strict=True)), statistics.median(totals), max(totals)]
        labels = ["loses power" if loses_power else "is killed", "takes a spare" if has_spare else "has three stages"]
        print(f"| {' | '.join([*labels, *(f'{each:.1f} s' for each in seconds)])} |", flush=True)
        worst = max(worst, *totals)
    print(f"\nThe target is {TARGET_SECONDS} s once the death is noticed. The worst took {worst:.1f} s.")


if __name__ == "__main__":
    main()
