"""Runs tests that could crash or hang in a worker process, which they share until one does."""

import faulthandler
import functools
import importlib
import multiprocessing
import traceback

import pytest

TIME_LIMIT = 180

_worker = None


def isolated(test):
    """Decorates a test whose arguments can be pickled."""

    @functools.wraps(test)
    def run(**arguments):
        global _worker
        process, pipe = _worker or _start()
        _worker = None
        pipe.send((test.__module__, test.__name__, arguments))
        try:
            if not pipe.poll(TIME_LIMIT):
                process.kill()
                pytest.fail(f"no answer in {TIME_LIMIT} s")
            failure = pipe.recv()
        except EOFError:
            process.join()
            pytest.fail(f"the process died with code {process.exitcode}")
        _worker = process, pipe
        if failure:
            pytest.fail(failure, pytrace=False)

    return run


def _start():
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _serve(pipe):
    faulthandler.enable()
    importlib.import_module("conftest")
    while True:
        module, name, arguments = pipe.recv()
        faulthandler.dump_traceback_later(TIME_LIMIT - 20)
        try:
            getattr(importlib.import_module(module), name).__wrapped__(**arguments)
            failure = None
        except BaseException:
            failure = traceback.format_exc()
        faulthandler.cancel_dump_traceback_later()
        pipe.send(failure)
