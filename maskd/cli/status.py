"""Show the status of a running daemon, or of each daemon in a pool."""

import argparse
import json
from datetime import timedelta
from typing import Any

from maskd.cli import console, targets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    targets.add_argument(parser)
    parser.add_argument("--json", action="store_true", help="print a list with an entry per daemon")


def run(args: argparse.Namespace) -> int:
    import grpc

    from maskd_client import _errors
    from maskd_client._wire.proto import maskd_pb2, maskd_pb2_grpc

    reports: list[dict[str, Any]] = []
    for address, channel, metadata in targets.daemons(args.target):
        call = maskd_pb2_grpc.MaskServiceStub(channel).Status
        try:
            status = call(maskd_pb2.StatusRequest(), timeout=targets.TIMEOUT, metadata=metadata)
            reports.append({"address": address, **_plain(status)})
        except grpc.RpcError as error:
            reason = str(_errors.from_rpc(error, address))
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                reason = f"no daemon answers at {address}: {error.details()}"
            reports.append({"address": address, "error": reason})
    if args.json:
        print(json.dumps(reports, indent=2))
    else:
        for index, report in enumerate(reports):
            console.show(*[""] * bool(index), *_render(report))
    return any("error" in report for report in reports)


def _plain(message: Any) -> dict[str, Any]:
    """Converts a message to a dict. protobuf's own converter writes 64-bit numbers as strings."""
    values = {field: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
    return {f.name: list(map(_plain, v)) if f.message_type else v for f, v in values.items()}


def _render(report: dict[str, Any]) -> list[Any]:
    if "error" in report:
        return [report["error"]]
    state = "draining" if report["draining"] else "up"
    lines: list[Any] = [
        "maskd {version} at {address}, ".format_map(report)
        + f"{state}, started {timedelta(seconds=round(report['uptime_seconds']))} ago",
        "clients: {connections} connected, {open_sequences} open sequences".format_map(report),
        "workers: {workers} for {tokenizers} tokenizers, "
        "{queued_compiles} compiles queued".format_map(report),
        f"cache: {report['grammars']} grammars, "
        f"{report['cache_bytes'] / 2**20:.1f} of {report['cache_limit_bytes'] / 2**20:.0f} MiB",
    ]
    if report["costliest"]:
        header = "costliest", "backend", "schema", "tenant", "compile s", "steps s", "KiB", ""
        lines += ["", console.table(header, map(_cost_row, report["costliest"]), left=4)]
    if any(load["tenant"] for load in report["tenants"]):
        counts = "open_sequences", "compiles", "refusals", "failures"
        rows = ([_text(t["tenant"]), *(str(t[n]) for n in counts)] for t in report["tenants"])
        lines += ["", console.table(["tenant", "sequences", *counts[1:]], rows)]
    for each in report["quarantined"]:
        whose = f" ({_text(each['name'])} of {_text(each['tenant'])})"
        whose *= bool(each["name"] or each["tenant"])
        lines.append(f"quarantined: {each['id']:.12}{whose}, {each['seconds_left']:.0f} s left")
    return lines


def _cost_row(cost: dict[str, Any]) -> list[str]:
    names = cost["id"][:12], cost["backend"], _text(cost["name"]), _text(cost["tenant"])
    times = f"{cost['compile_seconds']:.3f}", f"{cost['step_seconds']:.3f}"
    return [*names, *times, str(cost["bytes"] >> 10), "set aside" if cost["set_aside"] else ""]


def _text(name: str) -> str:
    """A user's text, which must neither command the terminal nor begin a line of its own."""
    return (name if name.isprintable() else ascii(name)[1:-1]) or "-"
