"""`python kill_on_progress.py TEXT ARGUMENTS...` runs `hoplite`, and kills it after an event that contains TEXT."""

import os
import signal
import sys
from threading import Timer

from hoplite.cli import main
from hoplite_core.utils.progress import forward_progress

KILL_DELAY_S = 0.01  # shorter than the shortest stage


def kill_process_on_match(event):
    if trigger_text in str(event):
        Timer(KILL_DELAY_S, os.kill, [os.getpid(), signal.SIGKILL]).start()


if __name__ == "__main__":
    trigger_text = sys.argv.pop(1)
    with forward_progress(kill_process_on_match):
        main()
