"""Running the daemon: it binds its addresses, serves, drains and stops."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import threading
import time

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from maskd.server import tracing, wire
from maskd.server.access import Access
from maskd.server.masks import shared_file
from maskd.server.processes import forker
from maskd.server.settings import Settings
from maskd.server.transport import listen
from maskd.server.transport.service import SERVICE, MaskService

logger = logging.getLogger(__name__)

_SERVICE = SERVICE.full_name
_STOP_GRACE = 1.0
# A client holds no sequence between two requests, so a drain ends only after this long idle.
_QUIET_SECONDS = 0.5
_DRAIN_POLL_SECONDS = 0.05
_HEALTH_SECONDS = 0.1


async def serve(settings: Settings) -> None:
    """Prints each bound address on a line of its own, then serves.

    SIGTERM drains, and SIGINT stops at once. Raises CannotListen, BadAccess or BadTracing.
    """
    access = Access(settings)
    loop, stop, hurry = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGINT, lambda: (stop.set(), hurry.set()))  # type: ignore[func-returns-value]
    if settings.exit_with_stdin:
        threading.Thread(target=_stop_at_end_of_stdin, daemon=True).start()
    tracing.set_up()
    shared_file.sweep(settings.table_dir)

    server = grpc.aio.server(options=_options(settings))
    service, health_service = MaskService(settings, access), health.aio.HealthServicer()
    server.add_generic_rpc_handlers([service.handler()])
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    reflection.enable_server_reflection(
        [_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )

    async def set_health(value: int) -> None:
        for name in ("", _SERVICE):
            await health_service.set(name, value)

    async def report_health() -> None:
        await forker.warm_up()
        await set_health(health_pb2.HealthCheckResponse.SERVING)
        logger.info("ready")
        while True:
            await asyncio.sleep(_HEALTH_SECONDS)
            if service.is_stuck:
                await set_health(health_pb2.HealthCheckResponse.NOT_SERVING)
                while service.is_stuck:
                    service.end_stuck_sessions()
                    await asyncio.sleep(_HEALTH_SECONDS)
                await set_health(health_pb2.HealthCheckResponse.SERVING)

    await set_health(health_pb2.HealthCheckResponse.NOT_SERVING)
    sockets = contextlib.ExitStack()
    addresses = [listen.bind(server, address, access, sockets) for address in settings.listen]
    if settings.metrics_listen:
        addresses.append(listen.bind_metrics(settings.metrics_listen, service.status))
    await server.start()
    print(*addresses, sep="\n", flush=True)
    gc.freeze()
    reporting = asyncio.create_task(report_health())
    try:
        await stop.wait()
        reporting.cancel()
        service.draining = True
        await set_health(health_pb2.HealthCheckResponse.NOT_SERVING)
        logger.info("draining")
        await _drain(service, settings.grace_period - _STOP_GRACE, hurry)
    finally:
        # While the sockets are open, no other file can have the same inode as one of them.
        sockets.close()
        service.end_sessions()
        await server.stop(grace=_STOP_GRACE)
        service.tokenizers.close()
        forker.kill_all()
        tracing.shut_down()


async def _drain(service: MaskService, seconds: float, hurry: asyncio.Event) -> None:
    """Returns once the clients have moved to another daemon or finished, or time is up."""
    began = last_busy = time.monotonic()
    while service.sessions and not hurry.is_set() and (now := time.monotonic()) < began + seconds:
        if service.busy:
            last_busy = now
        elif now > last_busy + _QUIET_SECONDS:
            return
        await asyncio.sleep(_DRAIN_POLL_SECONDS)


def _options(settings: Settings) -> list[tuple[str, int]]:
    half = min(2**31 - 1, max(1, round(500 * settings.client_timeout)))
    return [
        ("grpc.max_receive_message_length", wire.max_bytes(settings)),
        ("grpc.max_send_message_length", -1),
        # Otherwise two daemons would silently share one port.
        ("grpc.so_reuseport", 0),
        # A frozen or vanished client answers no ping, which ends its session.
        ("grpc.keepalive_time_ms", half),
        ("grpc.keepalive_timeout_ms", half),
        ("grpc.http2.ping_timeout_ms", half),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def _stop_at_end_of_stdin() -> None:
    with contextlib.suppress(OSError):
        while os.read(0, 4096):
            pass
    os.kill(os.getpid(), signal.SIGINT)
