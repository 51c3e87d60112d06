"""Long measurements are made of parts, which are kept so that a run can be resumed."""

import argparse
import json
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from tests.measure.tables import REPORTS


def folder_for(measurement, resumes):
    folder = REPORTS / "parts" / measurement
    if not resumes:
        shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _command_line():
    parser = argparse.ArgumentParser()
    parser.add_argument("--resume", action="store_true", help="keep the runs in reports/parts")
    return parser


def folder_as_asked(measurement):
    return folder_for(measurement, _command_line().parse_args().resume)


def seed_and_folder(measurement):
    (parser := _command_line()).add_argument("seed", type=int)
    given = parser.parse_args()
    return given.seed, folder_for(measurement, given.resume)


def kept(path, function, *arguments):
    if not path.exists():
        path.write_text(json.dumps(function(*arguments)))
    return json.loads(path.read_text())


def on_all_cores(folder, function, jobs):
    """Each job is a tuple of arguments, and gets a process of its own."""
    cores = len(os.sched_getaffinity(0))
    with ProcessPoolExecutor(cores, get_context("spawn"), max_tasks_per_child=1) as pool:
        results = {
            job: pool.submit(kept, folder / f"{'-'.join(map(str, job))}.json", function, *job)
            for job in jobs
        }
    return {job: result.result() for job, result in results.items()}
