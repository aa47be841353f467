#!/bin/bash
# Runs an Episweep command on all nodes of a Slurm job. Submit the same line again to go on after a time limit:
#
#     sbatch deploy/slurm.sbatch run sweep.yaml out=runs/first
#
# Options before the file's name, such as --nodes=8 or --time=2:00:00, replace those below.
#SBATCH --job-name=episweep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --mem-per-cpu=2G
#SBATCH --time=12:00:00
# Two minutes before the time limit, the driver stops sending calls and records those in flight.
#SBATCH --signal=B:TERM@120
# The run outlives any node but the first.
#SBATCH --no-kill
# A job that Slurm requeues keeps its earlier output.
#SBATCH --open-mode=append
set -eu

if [[ $# -eq 0 || ($1 == run && " $* " != *" out="*) ]]; then
    echo "Give a command, and give run its out=FOLDER. Without that, each submission pays for a new run." >&2
    echo "Example: sbatch slurm.sbatch run sweep.yaml out=runs/first" >&2
    exit 2
fi

# Load your modules or activate your environment here, unless the shell that you submit from has done so.

# With exec, the signal reaches the driver, and the job's exit code is the driver's.
exec episweep "$@" engine=ray engine.address=slurm
