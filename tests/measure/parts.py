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


def seed_and_folder(measurement):
    """From the command line."""
    parser = argparse.ArgumentParser()
    parser.add_argument("seed", type=int)
    parser.add_argument("--resume", action="store_true", help="keep the runs in reports/parts")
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
