"""Why a run was slow, from how the sites and rank 0 spent their time."""

from statistics import median

Seconds = tuple[float, float, float]  # computing, synchronising and waiting

_WORTH_SAYING = 0.2


def waiting_share(sites: dict[int, Seconds]) -> float:
    return 1 - sum(own[0] for own in sites.values()) / max(1e-9, sum(map(sum, sites.values())))


def advice(
    sites: dict[int, Seconds],
    coordinator_busy: float,
    given_up: float = 0.0,
    batches: dict[int, int] | None = None,
    chose_to_wait: bool = False,
    takes_rates: bool = True,
) -> str | None:
    """Names whichever accounts for the most of an average site's lost time."""
    if (share := waiting_share(sites)) <= _WORTH_SAYING:
        return None
    computing, synchronising, waiting = (sum(column) / len(sites) for column in zip(*sites.values(), strict=True))
    slowest = max(sites, key=lambda site: sites[site][0])
    others = median([own[0] for site, own in sites.items() if site != slowest] or [computing])
    stalled = min(waiting, given_up)
    waiting -= stalled
    behind = min(waiting, sites[slowest][0] - computing)
    merging = min(waiting - behind, coordinator_busy)
    counts = [(batches or {}).get(site, 0) for site in sites]
    if batches and batches.get(slowest, 0) > 1.2 * median(counts):
        straggler = (
            f"site {slowest} has the most batches, so the others wait to finish with it; that is as it should be"
        )
    else:
        straggler = (
            f"site {slowest} is a straggler, computing for {sites[slowest][0]:.1f} s against {others:.1f} s; "
            f"give it a faster device, or {'a smaller share in data.rates' if takes_rates else 'smaller batches'}"
        )
    if chose_to_wait:
        unlike = (
            "their data is unlike, so the run has them send more and wait for each step; sync.max_lag overrides that"
        )
        causes = {straggler: behind, unlike: synchronising + waiting - behind}
    else:
        causes = {
            straggler: behind,
            "the coordinator is busy merging; give rank 0 a core of its own, or use fewer sites": merging,
            "ranks share cores, or the link is slow; give each a core, or raise sync.max_lag": waiting
            - behind
            - merging,
            "batches are short beside the work of a round; use larger ones": synchronising,
        }
    causes["they waited for a site that was lost; lower site_timeout"] = stalled
    return f"the sites spent {share:.0%} of their time not training: {max(causes, key=causes.__getitem__)}"
