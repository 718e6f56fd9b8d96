#!/usr/bin/env bash
# One site that dials in to a coordinator elsewhere, with a task for each of its GPUs.
# Activate mpifgm's environment first.
#
#     sbatch --ntasks=4 --gpus-per-node=4 slurm/site.sbatch north.invite data.path=books --out runs/north
#     MPIFGM_INVITE=north.invite sbatch --ntasks=4 --gpus-per-node=4 slurm/site.sbatch python train.py
#
#SBATCH --job-name=mpifgm-site
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=2
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

[[ ${MPIFGM_INVITE-} ]] || set -- mpifgm connect "$@"
srun --mpi=pmix --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=1 "$@" &
job=$!

# Slurm signals only this shell. USR1 means that time is nearly up; after TERM, Slurm decides what follows.
requeue=
trap 'requeue=yes; kill -USR1 $job' USR1
trap 'kill -USR1 $job' TERM
while wait $job; status=$?; kill -0 $job 2>/dev/null; do :; done

[[ $requeue && $status != 0 && $status != 2 ]] && scontrol requeue "$SLURM_JOB_ID"
exit $status
