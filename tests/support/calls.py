"""Counts a worker's calls by the server's own counters."""

from collections import Counter

from support.web import Site


class Calls:
    """Those that shard 0 has ended since this was made, but for the renewals of leases."""

    def __init__(self, cluster):
        self._site, self._before = Site(cluster.http_addresses[0]), None
        # A call is counted just after its last message, so wait until the counts stand still.
        while (now := self._totals()) != self._before:
            self._before = now

    def counts(self):
        return self._totals() - self._before

    def _totals(self):
        totals = Counter()
        for sample in self._site.samples():
            if sample.name == "paramd_rpcs_total" and sample.labels["method"] != "RenewLease":
                totals[sample.labels["method"]] += sample.value
        return totals
