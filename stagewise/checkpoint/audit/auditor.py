"""The audit as a collective: each rank reports, the first one checks, and the plan is kept for the next save."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stagewise.checkpoint.audit import checks
from stagewise.checkpoint.audit.holders import HolderIndex
from stagewise.checkpoint.audit.write_plan import Plan, Share
from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.state.fingerprint import fingerprint
from stagewise.checkpoint.state.shards import LocalShard, ShardInfo
from stagewise.errors import ConfigError, LayoutError
from stagewise.names import printable
from stagewise.pipeline.layout import Layout


@dataclass(frozen=True)
class _Accepted:
    claims: list[ShardInfo]
    layout: Layout | None
    share: Share


def audit_claims(claims: Sequence[Sequence[ShardInfo]], layout: Layout | None) -> Plan:
    """Check ownership and completeness, and plan the save."""
    census = HolderIndex(claims, layout.ties if layout else ())
    finding = (
        (layout and checks.check_ownership(census, layout))
        or checks.check_optimizer_names(census)
        or checks.check_uniformity(census)
        or checks.check_nesting(census)
        or checks.check_completeness(census, layout)
    )
    if finding:
        raise finding
    return Plan(census)


def take_fingerprints(pieces: Sequence[LocalShard], share: Share) -> list[bytes]:
    return [
        b"".join([_fingerprint(pieces[position], all_on_host) for position in positions])
        for positions, all_on_host in share.fingerprint
    ]


def _fingerprint(piece: LocalShard, all_on_host: bool) -> bytes:
    try:
        return fingerprint(piece.value, all_on_host)
    except Exception as error:
        if piece.info.dtype:
            raise
        raise ConfigError(
            f"{printable(piece.info.name)} holds a value that cannot be compared between ranks ({error}). "
            "Save plain data: numbers, strings, bytes, lists, dicts, tensors or NumPy arrays."
        ) from error


class Auditor:
    """Audits the saves of one group of ranks."""

    def __init__(self, ranks: Collectives) -> None:
        self._ranks = ranks
        self._accepted: _Accepted | None = None
        self.plan: Plan | None = None
        """The plan in force, on the first rank."""

    def check_names(self, stock: Callable[[], list[LocalShard]], layout: Layout | None) -> Share:
        """Check ownership and completeness, unless no rank's names or shapes changed since they last passed."""
        claims: list[ShardInfo] = []

        def unchanged() -> bool:
            if layout is not None and not isinstance(layout, Layout):
                raise LayoutError(f"layout must come from plan_stages(), and is a {type(layout).__name__}.")
            claims.extend(piece.info for piece in stock())
            return self._accepted is not None and (self._accepted.claims, self._accepted.layout) == (claims, layout)

        def replan(reports: list[tuple[list[ShardInfo], object]]) -> list[Share]:
            if others := [rank for rank, (_, stages) in enumerate(reports) if stages != reports[0][1]]:
                raise LayoutError(
                    f"ranks 0 and {others[0]} passed different layouts. Plan once, from the unsplit model."
                )
            self.plan = audit_claims([own for own, _ in reports], layout)
            return self.plan.shares

        if not self._ranks.agree(unchanged, all) or self._accepted is None:
            self._accepted = None
            share = self._ranks.scatter(lambda: (claims, layout.stages if layout else None), replan)
            self._accepted = _Accepted(claims, layout, share)
        return self._accepted.share

    def check_agreement(self, pieces: Sequence[LocalShard], share: Share) -> None:
        """Show that each copy that will not be written equals the one that will."""

        def compare(fingerprints: list[list[bytes]]) -> None:
            if self.plan and (finding := self.plan.check_agreement(fingerprints)):
                raise finding

        self._ranks.agree(lambda: take_fingerprints(pieces, share), compare)
