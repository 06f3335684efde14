"""python -m benchmarks.conformance --seed 1 --calls 1000, or --seed 1 --replay 17.

These families are for finding faults, and have no figure in the docs: chains (two to five ops that
a runtime may fuse), layers (those of torch.nn, with a dynamic axis), size-one (a dynamic axis that
is 1 in the example), narrow (bfloat16 and small integers) and non-finite (one infinity or NaN).
"""

import argparse
import collections
import functools
import gc
import json
import logging
import multiprocessing
import sys
import warnings
from multiprocessing.connection import wait

import onnxruntime
import torch
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from ..warm_torch import cache_export_setup
from . import calls
from .judge import OUTCOMES, PATHS, TENSORRT_PATHS, WEBGPU_PATHS, evaluate, judge


def _prepare():
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    onnxruntime.set_default_logger_severity(4)
    torch.set_num_threads(1)
    cache_export_setup()


def _work(connection, draw, paths):
    _prepare()
    draw(0)
    gc.freeze()  # The collector need not walk torch and OpInfo again and again.
    while True:
        index, isolated = connection.recv()
        call = draw(index)
        connection.send(str(call))
        connection.send({isolated: judge(call, isolated)} if isolated else evaluate(call, paths))


class Worker:
    """A process that judges calls. If the runtime crashes it, the sweep goes on with a new one."""

    def __init__(self, draw, paths):
        self.draw, self.paths = draw, paths
        self._start()

    def _start(self):
        self.connection, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.Process(
            target=_work, args=(theirs, self.draw, self.paths), daemon=True
        )
        self.process.start()
        theirs.close()

    def submit(self, index, isolated=None):
        self.index = index
        self.connection.send((index, isolated))
        self.description = self.connection.recv()

    def result(self, isolated=None):
        try:
            return self.connection.recv()
        except EOFError:
            self._start()
        if isolated:
            return {isolated: ("does not run", "the process died")}
        verdicts = {}
        for path in self.paths:  # Once more, a path at a time, to find the one that crashes.
            self.submit(self.index, path)
            verdicts |= self.result(path)
        return verdicts


def sweep(draw, wanted, paths, jobs):
    """Yields a record for each call drawn, until ``wanted`` of them could be captured."""
    workers = {Worker(draw, paths) for _ in range(jobs)}
    drawn, judged, busy = 0, 0, set()
    while judged < wanted:
        for worker in list(workers - busy)[: wanted - judged - len(busy)]:
            worker.submit(drawn)
            busy.add(worker)
            drawn += 1
        ready = wait([worker.connection for worker in busy])
        for worker in [worker for worker in busy if worker.connection in ready]:
            busy.remove(worker)
            verdicts = worker.result()
            judged += verdicts is not None
            yield {"index": worker.index, "call": worker.description, "verdicts": verdicts}


def summarize(records, paths, console):
    judged = [record for record in records if record["verdicts"]]
    title = f"{len(judged)} calls, and {len(records) - len(judged)} that cannot be captured"
    table = Table("outcome", *paths, "meaning", title=title)
    counts = [collections.Counter(r["verdicts"][path][0] for r in judged) for path in paths]
    for outcome, meaning in OUTCOMES.items():
        table.add_row(outcome, *(str(count[outcome]) for count in counts), meaning)
    faults = [fault for record in judged for fault in _faults(record, paths)]
    print(*faults, sep="\n")
    console.print(table)
    return bool(faults)


def _faults(record, paths):
    verdicts = record["verdicts"]
    stock = next((verdicts[path][0] for path in verdicts if path.startswith("stock")), "")
    for path in (path for path in paths if not path.startswith("stock")):
        outcome, detail = verdicts[path]
        if path == "default on TensorRT":  # It promises only to build where stock's graph is right.
            is_fault = outcome == "does not build" and stock == "right"
        elif outcome in ("refused", "no lowering"):
            # TensorRT builds stock's float64 graphs by narrowing them, which we refuse to do.
            is_fault = stock == "right" and not (path == "tensorrt-rtx" and "float64" in detail)
        else:
            is_fault = outcome not in ("right", "guarded", "retraced")
        if is_fault:
            index, call = record["index"], record["call"]
            yield f"#{index} {path} {outcome} (stock: {stock}): {call}: {detail}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--calls", type=int, default=1000, help="how many to judge")
    parser.add_argument("--family", help="only this one of the families in calls.py, op by op")
    parser.add_argument("--only", default="", help="a regular expression for the ops' names")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--tensorrt", action="store_true", help="build engines, and not sessions")
    parser.add_argument("--webgpu", action="store_true", help="run on WebGPU's real shaders")
    parser.add_argument("--routes", action="store_true", help="compare export with a retraced one")
    parser.add_argument("--no-drop-in", action="store_true")
    parser.add_argument("--no-stock", action="store_true", help="except where export fails")
    parser.add_argument(
        "--replay", type=int, nargs="+", metavar="INDEX", help="judge these, in this process"
    )
    parser.add_argument(
        "--log", type=argparse.FileType("w"), help="write each record as a line of JSON"
    )
    options = parser.parse_args()
    left_out = {"drop-in": options.no_drop_in, "stock": options.no_stock}
    paths = TENSORRT_PATHS if options.tensorrt else WEBGPU_PATHS if options.webgpu else PATHS
    paths = [path for path in paths if not left_out.get(path.split()[0])]
    paths += ["routes"] * options.routes
    draw = functools.partial(calls.draw, options.seed, family=options.family, only=options.only)

    if options.replay:
        _prepare()
        for index in options.replay:
            call = draw(index)
            print(
                f"#{index} {call}", *(f"  {path}: {judge(call, path)}" for path in paths), sep="\n"
            )
        return 0
    records = []
    with Progress(console=Console(stderr=True)) as progress:
        task = progress.add_task(f"seed {options.seed}", total=options.calls)
        for record in sweep(draw, options.calls, paths, options.jobs):
            records.append(record)
            progress.advance(task, record["verdicts"] is not None)
            if options.log:
                print(json.dumps(record), file=options.log, flush=True)
    return int(summarize(records, paths, Console(width=110)))


if __name__ == "__main__":
    sys.exit(main())
