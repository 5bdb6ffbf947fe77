"""Train every model of transformers for one step on three stages, and compare it with the unsplit model.

Each is built tiny, twice: whole on the CPU, and on the meta device, from where it goes into a Pipeline and is given the
whole one's weights. The loss and every gradient are compared, on a batch with uneven padding and labels.

    python -m scripts.nightly.model_sweep [MODEL_TYPE ...] [--tasks TASK ...] [--results FILE] [--write]

It exits 1 if a model is wrong or fails, or if one that swept_models.txt lists is no longer equal.
"""

import argparse
import contextlib
import json
import logging
import resource
import signal
import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
import transformers

import stagewise.training
from scripts.nightly.model_sweep.comparison import Result, check
from scripts.nightly.model_sweep.tasks import BARE_PARTS, TASKS
from stagewise.training.swept import swept_classes

SWEPT_MODELS = Path(stagewise.training.__file__).with_name("swept_models.txt")
OUTCOMES = ("equal", "refused", "wrong", "failed", "unbuilt")
REFUSED_AS_BARE_PARTS = {"blt", "hrm_text", "mamba2", "reformer", "xlm"}
CPU_SECONDS_A_MODEL, MOST_BYTES = 30, 4 * 2**30


@contextlib.contextmanager
def time_limit() -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise TimeoutError(f"it took over {CPU_SECONDS_A_MODEL} s")

    signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_A_MODEL)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def equal_classes(results: Sequence[Result]) -> set[str]:
    """Those that are equal in each of their tasks."""
    results = [result for result in results if result.task != BARE_PARTS and result.model_class]
    doubtful = {result.model_class for result in results if result.outcome != "equal"}
    return {result.model_class for result in results} - doubtful


def listing(results: Sequence[Result]) -> str:
    """A line for each equal class, with the sides on which its padding can be trimmed."""
    sides = {result.model_class: result.trimmable_sides for result in results if result.task == "causal-lm"}
    return "".join(" ".join([name, *sides.get(name, ())]) + "\n" for name in sorted(equal_classes(results)))


def faults(results: Sequence[Result], listed: Mapping[str, frozenset[str]]) -> list[Result]:
    found = []
    for result in results:
        if result.task == BARE_PARTS:
            is_a_loss = result.outcome == "refused" and result.model_type not in REFUSED_AS_BARE_PARTS
        else:
            is_a_loss = result.outcome != "equal" and result.model_class in listed
        if result.task == "causal-lm" and not listed.get(result.model_class, frozenset()) <= {*result.trimmable_sides}:
            found.append(result._replace(outcome="wrong", cause=result.cause or "with its padding trimmed"))
        elif is_a_loss or result.outcome in ("wrong", "failed"):
            found.append(result)
    return found


def print_counts(results: Sequence[Result]) -> None:
    print(f"\ntransformers {transformers.__version__}\n\n| task | {' | '.join(OUTCOMES)} |\n|{'---|' * 6}")
    for task in dict.fromkeys(result.task for result in results):
        counts = Counter(result.outcome for result in results if result.task == task)
        print(f"| {task} | {' | '.join(str(counts[outcome]) for outcome in OUTCOMES)} |")
    if causal := [result for result in results if (result.task, result.outcome) == ("causal-lm", "equal")]:
        sides = Counter(side for result in causal for side in result.trimmable_sides)
        chunked = sum(result.has_chunked_loss for result in causal)
        print(f"\nOf the equal causal LMs, {chunked} have a chunked loss. Padding can be trimmed for {dict(sides)}.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL_TYPE", help="such as llama; by default all")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--results", type=Path, help="a file of JSON lines to add to; the models in it are skipped")
    parser.add_argument("--again", nargs="+", choices=OUTCOMES, default=[], help="except those with these outcomes")
    parser.add_argument("--write", action="store_true", help="list the equal models in swept_models.txt")
    options = parser.parse_args()
    if unknown := set(options.models).difference(*(TASKS[task].model_types for task in options.tasks)):
        parser.error(f"transformers {transformers.__version__} has no model {min(unknown)!r} for these tasks")
    if options.write and (options.models or set(TASKS) - set(options.tasks) - {BARE_PARTS}):
        parser.error("--write needs all models and tasks")
    return options


def main() -> int:
    options = parse_arguments()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))

    known, results = {}, []
    for line in options.results.read_text().splitlines() if options.results and options.results.exists() else []:
        result = Result(**json.loads(line))
        known[result.task, result.model_type] = result
    for task in options.tasks:
        for model_type in TASKS[task].model_types:
            if options.models and model_type not in options.models:
                continue
            result = known.get((task, model_type))
            if result is None or result.outcome in options.again:
                started = time.process_time()
                with time_limit():
                    result = check(task, model_type)
                seconds = time.process_time() - started
                print(f"{task:24} {model_type:28} {result.outcome:8} {seconds:4.1f} s  {result.cause}", flush=True)
                if options.results:
                    with options.results.open("a") as file:
                        print(json.dumps(result._asdict()), file=file)
            results.append(result)

    print_counts(results)
    if options.write:
        SWEPT_MODELS.write_text(listing(results))
        swept_classes.cache_clear()
    found = faults(results, swept_classes())
    for result in found:
        print(f"{result.model_type} must be equal for {result.task}, and is {result.outcome}: {result.cause}")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
