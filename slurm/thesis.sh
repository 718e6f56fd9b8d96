#!/usr/bin/env bash
# Submits all 330 runs of Konidaris's thesis as three job arrays, each run simulated in one task.
# Activate mpifgm's environment first. Arguments after the folder go to every run; SBATCH_* variables go to Slurm.
#
#     slurm/thesis.sh runs/thesis data.path=/scratch/mnist
#     python analysis/compare.py runs/thesis
set -euo pipefail
out=${1:?name the folder for the runs}
shift
common=(protocol.name=fgm,dms protocol.check_every=1,2,3 "$@" --sites 4,8,16,32,64 --simulate --out "$out")

submit() {
    local cells
    cells=$(mpifgm sweep "$@" "${common[@]}" --dry-run | wc -l)
    sbatch --array="0-$((cells - 1))" "$(dirname "$0")/sweep.sbatch" "$@" "${common[@]}"
}

submit paper-cnn protocol.threshold=8e-4,8e-3,8e-2 data.rates=uniform,skewed
submit paper-elm data.drift=virtual,recurring,sudden,hybrid data.rates=uniform
submit paper-elm data.drift=hybrid data.rates=skewed
