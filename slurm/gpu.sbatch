#!/usr/bin/env bash
# One run over several nodes. Each node is a site, with a rank for each GPU; rank 0 is on the first, without one.
# Activate mpifgm's environment first. Give each node one task more than it has GPUs.
# With RANKS_PER_SITE=1, each GPU is a site.
#
#     sbatch --nodes=2 --gpus-per-node=4 --ntasks-per-node=5 slurm/gpu.sbatch mnist --out runs/a
#
#SBATCH --job-name=mpifgm
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=5
#SBATCH --cpus-per-task=2
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# One line for each rank, naming its node.
export SLURM_HOSTFILE=$(mktemp) SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}
trap 'rm -f "$SLURM_HOSTFILE"' EXIT
scontrol show hostnames "$SLURM_JOB_NODELIST" |
    awk -v gpus=$((SLURM_NTASKS_PER_NODE - 1)) '{ for (i = NR > 1; i <= gpus; i++) print }' >"$SLURM_HOSTFILE"

srun --mpi=pmix --kill-on-bad-exit=1 --distribution=arbitrary --ntasks="$(wc -l <"$SLURM_HOSTFILE")" \
    mpifgm run "$@" device="${DEVICE:-cuda}" ranks_per_site="${RANKS_PER_SITE:-host}" &
job=$!

# Slurm signals only this shell. USR1 means that time is nearly up; after TERM, Slurm decides what follows.
requeue=
trap 'requeue=yes; kill -USR1 $job' USR1
trap 'kill -USR1 $job' TERM
while wait $job; status=$?; kill -0 $job 2>/dev/null; do :; done

[[ $requeue && $status != 0 && $status != 2 ]] && scontrol requeue "$SLURM_JOB_ID"
exit $status
