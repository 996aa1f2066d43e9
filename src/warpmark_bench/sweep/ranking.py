"""Each pass against its fastest peer, worst first, and the geometric means. All from the report's cases."""

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import geometric_mean

from warpmark_bench.report import Json

SPEEDUPS = ("speedup", "torch_speedup", "call_speedup", "torch_call_speedup")
GROUPS = ("recurrent", "float32 attention", "float32 matmul", "deterministic backward", "the rest", "transfer")
_SOFTMAX_FAMILIES = ("attention", "paged")


def ranking(cases: list[Json]) -> list[Json]:
    """A wrong pass has no time, and is not among them. Those without a peer come last."""
    return sorted((row for case in cases for row in _rows(case)), key=_worst)


def means(rows: list[Json]) -> list[Json]:
    """For each group, and for each family of a group that has several."""
    entries = []
    for group in GROUPS:
        own = [row for row in rows if row["group"] == group]
        families = defaultdict(list)
        for row in own:
            families[row["family"]].append(row)
        parts = ([("all", own)] if len(families) > 1 else []) + sorted(families.items())
        entries += [{"group": group, "family": family, **_summary(part)} for family, part in parts]
    return entries


def _rows(case: Json) -> Iterator[Json]:
    group = _group(case)
    for name, entry in case["passes"].items():
        if entry["failure"]:
            continue
        peers = {peer: times for peer, times in entry["rivals"].items() if not times["failure"]}
        row = {"case": case["case"], "family": case["family"], "pass": name}
        yield row | {"group": group} | _compared(entry, peers)
        repeatable = {peer: times for peer, times in peers.items() if peer.endswith(" deterministic")}
        if repeatable:
            yield row | {"group": "deterministic backward"} | _compared(entry, repeatable)


def _group(case: Json) -> str:
    family: str = case["family"]
    if case["dtype"] == "float32" and family in (*_SOFTMAX_FAMILIES, "matmul"):
        return "float32 matmul" if family == "matmul" else "float32 attention"
    return family if family in GROUPS else "the rest"


def _compared(entry: Json, peers: Json) -> Json:
    main = "device_us" if entry["device_us"] else "call_us"

    def fastest(time: str) -> str | None:
        return min((peer for peer in peers if peers[peer][time]), key=lambda peer: peers[peer][time], default=None)

    def speedup(time: str, ours: Json | None) -> float | None:
        peer = fastest(time)
        return peers[peer][time] / ours[time] if peer and ours and ours[time] else None

    speedups = [speedup(time, ours) for time in (main, "call_us") for ours in (entry, entry["through_torch"])]
    row = {"peer": fastest(main), "us": entry[main], "roofline_share": entry["roofline_share"]}
    return row | dict(zip(SPEEDUPS, speedups, strict=True))


def _worst(row: Json) -> float:
    return min((row[key] for key in SPEEDUPS[:2] if row[key]), default=math.inf)


def _summary(rows: list[Json]) -> Json:
    compared = [row for row in rows if row["peer"]]
    values = {key: [row[key] for row in compared if row[key]] for key in SPEEDUPS}
    return {
        "passes": len(compared),
        "without_peer": len(rows) - len(compared),
        "worst": min(map(_worst, compared), default=None),
        **{key: geometric_mean(own) if own else None for key, own in values.items()},
    }
