"""A training process that sends itself a real signal at a chosen moment."""

import os
import sys
from itertools import count

import torch

import sio
from sio.commands import train  # noqa: F401  (loaded once, by the fork server)
from sio.training import loop


def main(options, environment, signal_number, moment):
    """`moment` is (part of a file's path, n): the n-th call made from a file of that name."""
    os.environ.update(environment, HF_HUB_DISABLE_PROGRESS_BARS="1")
    torch.set_num_threads(1)
    loop.SECONDS_BETWEEN_SAVES = options.pop("seconds_between_saves")
    if moment is not None:
        (place, nth), calls = moment, count()

        def watch(frame, event, _):
            if event in ("call", "c_call") and place in frame.f_code.co_filename and next(calls) == nth:
                sys.setprofile(None)
                os.kill(os.getpid(), signal_number)

        run = loop.Trainer.run
        loop.Trainer.run = lambda self: sys.setprofile(watch) or run(self)
    try:
        sio.train(**options)
    except KeyboardInterrupt:
        os._exit(130)
    os._exit(0)
