"""This training process sends itself a real signal at a chosen moment."""

import os
import sys
from itertools import count

import torch

import sio
from sio.commands import train  # noqa: F401  (loaded once, by the fork server)
from sio.training import loop


def main(options, environment, signal_number, moment):
    """`moment` is (a module's name, n), and stands for the n-th call made from that module."""
    os.environ.update(environment, HF_HUB_DISABLE_PROGRESS_BARS="1")
    torch.set_num_threads(1)
    loop.SECONDS_BETWEEN_SAVES = options.pop("seconds_between_saves")
    if moment is not None:
        module, nth = moment
        calls = count()

        def watch(frame, event, _):
            is_in_module = frame.f_globals.get("__name__") == module
            if event in ("call", "c_call") and is_in_module and next(calls) == nth:
                sys.setprofile(None)
                os.kill(os.getpid(), signal_number)

        def watched_run(trainer, run=loop.Trainer.run):
            sys.setprofile(watch)
            run(trainer)

        loop.Trainer.run = watched_run
    try:
        sio.train(**options)
    except KeyboardInterrupt:
        os._exit(130)
    os._exit(0)
