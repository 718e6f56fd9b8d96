#!/usr/bin/env bash
# One mpirun across two pretend hosts, with a site of two ranks on each: train, kill a rank, resume and report.
# Each host has its own name, network, shared memory and run folder, and a 10 Mbit/s link joins them.
# Needs root, iproute2 and Open MPI, with mpifgm's environment active.
set -euo pipefail
self=$(realpath "$0")

if [[ ${1-} == on ]]; then  # on HOST COMMAND: what ssh is on a cluster
    shift
    exec ip netns exec "$1" unshare --uts --mount bash -c '
        hostname "$0" && mount --bind "$SCRATCH/$0" "$SCRATCH/disk" && mount -t tmpfs shm /dev/shm && eval "$@"' "$@"
fi
if [[ ${1-} != apart ]]; then  # so that nothing is left behind
    export SCRATCH=$(mktemp -d)
    trap 'rm -rf "$SCRATCH"' EXIT
    unshare --net --mount --pid --fork --mount-proc "$self" apart
    exit
fi

cd "$SCRATCH"
mkdir -p disk east west /run/netns
mount -t tmpfs netns /run/netns
printf '127.0.0.1 localhost\n10.0.0.1 east\n10.0.0.2 west\n' >hosts
mount --bind hosts /etc/hosts
ip netns add east
ip netns add west
ip link add name eth0 netns east type veth peer name eth0 netns west
for host in east west; do
    ip -n $host address add "$(awk "/$host/ { print \$1 }" hosts)/24" dev eth0
    ip -n $host link set dev lo up
    ip -n $host link set dev eth0 up
    tc -n $host qdisc add dev eth0 root tbf rate 10mbit burst 4000 limit 16mb
done

export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export PRTE_MCA_plm_ssh_agent="$self on" OMPI_MCA_plm_rsh_agent="$self on"
train() {
    "$self" on east mpirun --host east:3,west:2 --bind-to none mpifgm run demo ranks_per_site=host timing=lockstep \
        threads=1 stop.batches=1000 checkpoint.every=1 --out "$SCRATCH/disk/$1"
}

train unbroken
train broken &
until compgen -G 'east/broken/checkpoints/*.rank-0.ckpt' >/dev/null; do sleep 0.05; done
kill -KILL "$(ip netns pids west | sort -n | tail -n 1)"
if wait $!; then echo "the job should have failed" >&2; exit 1; fi
train broken

python - <<'END'
import mpifgm, pathlib, torch
broken, unbroken = (mpifgm.load(f"east/{name}").model.state_dict() for name in ("broken", "unbroken"))
assert all(torch.equal(broken[name], unbroken[name]) for name in broken), "the resumed run ended elsewhere"
assert not pathlib.Path("east/broken/rank-3.h5").exists(), "the hosts shared a folder"
END
cp west/broken/rank-*.h5 east/broken
mpifgm report east/broken --out report.html
echo "The resumed run has the unbroken one's model, bit for bit."
