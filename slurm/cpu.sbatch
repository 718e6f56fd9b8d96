#!/usr/bin/env bash
# One run on CPUs, with one task for rank 0 and one for each site. Activate mpifgm's environment first.
#
#     sbatch --ntasks=5 slurm/cpu.sbatch mnist --out runs/a
#
# Ranks start with mpirun, or with `srun --mpi=pmix` if LAUNCHER=srun. Paths are relative to where you submit.
#
#SBATCH --job-name=mpifgm
#SBATCH --ntasks=5
#SBATCH --cpus-per-task=2
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

if [[ ${LAUNCHER:-mpirun} == srun ]]; then
    srun --mpi=pmix --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=1 mpifgm run "$@" &
else
    mpifgm run "$@" --sites $((SLURM_NTASKS - 1)) &
fi
job=$!

# Slurm signals only this shell. USR1 means that time is nearly up; after TERM, Slurm decides what follows.
requeue=
trap 'requeue=yes; kill -USR1 $job' USR1
trap 'kill -USR1 $job' TERM
while wait $job; status=$?; kill -0 $job 2>/dev/null; do :; done

[[ $requeue && $status != 0 && $status != 2 ]] && scontrol requeue "$SLURM_JOB_ID"
exit $status
