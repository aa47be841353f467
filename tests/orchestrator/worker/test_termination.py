"""A worker's process that has started with SIGTERM blocked, as on a Ray that Episweep starts."""

import subprocess
import sys

SCRIPT = """
import multiprocessing, os, signal, subprocess, threading, time
from episweep.worker.termination import Termination

def work():
    termination = Termination()
    program = subprocess.Popen(["sleep", "100"])
    program.terminate()
    forks = [multiprocessing.get_context("fork").Process(target=time.sleep, args=(100,)) for _ in range(10)]
    for fork in forks:
        fork.start()
        fork.terminate()
        fork.join()
    print(program.wait(), {fork.exitcode for fork in forks}, termination.is_requested)
    os.kill(os.getpid(), signal.SIGCONT)
    print(termination.take_warning(), termination.take_warning())
    for _ in range(2):
        os.kill(os.getpid(), signal.SIGTERM)
    print(termination.is_requested)

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGCONT])
threading.Thread(target=work).start()
"""


def test_it_notices_sigterm_and_lives_on_while_its_children_die_of_it():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stdout) == (0, "-15 {-15} False\nTrue False\nTrue\n"), done.stderr
