#!/usr/bin/env bash
# A sweep as a job array, one cell a task. `mpifgm sweep ... --dry-run` lists the cells and their numbers.
# Activate mpifgm's environment first. Without --simulate, ask for one task more than the most sites.
#
#     sbatch --array=0-5 slurm/sweep.sbatch mnist protocol.name=fgm,periodic seed=0,1,2 --simulate --out runs/grid
#
#SBATCH --job-name=mpifgm-sweep
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=2
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

mpifgm sweep "$@" --index "${SLURM_ARRAY_TASK_ID:?submit this script with --array}" &
job=$!

# Slurm signals only this shell. USR1 means that time is nearly up; after TERM, Slurm decides what follows.
requeue=
trap 'requeue=yes; kill -USR1 $job' USR1
trap 'kill -USR1 $job' TERM
while wait $job; status=$?; kill -0 $job 2>/dev/null; do :; done

[[ $requeue && $status != 0 && $status != 2 ]] && scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
exit $status
