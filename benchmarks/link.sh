#!/usr/bin/env bash
# link.sh RATE COMMAND...: runs COMMAND with all its MPI and Gloo traffic on one link of RATE, such as 2mbit, and
# ends by printing "link bytes: N" on standard error. N includes packet headers and the launcher's own messages.
# The link is the loopback of a new network namespace, so this needs root, and iproute2.
set -eu
(($# > 1)) || { sed -n '2,4s/^# //p' "$0" >&2; exit 2; }

export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo GLOO_SOCKET_IFNAME=lo
# A burst of a few Ethernet packets, so that no message jumps the limit, and a queue long enough to drop none.
exec unshare --net bash -c '
    ip link set dev lo mtu 1500 up && tc qdisc add dev lo root tbf rate "$0" burst 4000 limit 64mb || exit 2
    "$@"
    status=$?
    tc -json -statistics qdisc show dev lo | sed -E "s/.*\"bytes\":([0-9]+).*/link bytes: \1/" >&2
    exit $status' "$@"
