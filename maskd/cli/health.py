"""Exit with 0 if a daemon is ready, for a container's probe."""

import argparse

from maskd.cli import targets
from maskd.cli.errors import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    targets.add_argument(parser)
    parser.add_argument("--live", action="store_true", help="pass while it starts or drains, too")


def run(args: argparse.Namespace) -> None:
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    reasons = []
    for address, channel, _ in targets.daemons(args.target):
        try:
            check = health_pb2_grpc.HealthStub(channel).Check  # type: ignore[attr-defined]
            status = check(health_pb2.HealthCheckRequest(), timeout=targets.TIMEOUT).status
        except grpc.RpcError as error:
            reasons.append(f"{address} does not answer: {error.details()}")
            continue
        if args.live or status == health_pb2.HealthCheckResponse.SERVING:
            return
        reasons.append(f"{address} is starting or draining")
    raise CommandError("; ".join(reasons))
