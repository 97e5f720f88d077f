"""The daemon's life: bind, serve, stop."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import threading

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from maskd.server import child, listen, table_file, wire
from maskd.server.service import MaskService
from maskd.server.settings import Settings
from maskd.worker.main import PRELOAD
from maskd_client._proto import maskd_pb2 as pb
from maskd_client._proto import maskd_pb2_grpc

log = logging.getLogger(__name__)

_SERVICE = pb.DESCRIPTOR.services_by_name["MaskService"].full_name
_STOP_GRACE = 1.0
_OPTIONS = {
    "grpc.max_receive_message_length": wire.MAX_MESSAGE_BYTES,
    "grpc.max_send_message_length": -1,
    # Otherwise two daemons would silently share one port.
    "grpc.so_reuseport": 0,
}


async def serve(settings: Settings) -> None:
    """Prints each bound address on a line of its own, then serves. Raises CannotListen."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    if settings.exit_with_stdin:
        threading.Thread(target=_stop_at_end_of_stdin, daemon=True).start()
    child.context.set_forkserver_preload(PRELOAD)
    table_file.sweep(settings.table_dir)

    server = grpc.aio.server(options=list(_OPTIONS.items()))
    service, status = MaskService(settings), health.aio.HealthServicer()
    maskd_pb2_grpc.add_MaskServiceServicer_to_server(service, server)  # type: ignore[arg-type]
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    reflection.enable_server_reflection(
        [_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )

    async def set_health(value: int) -> None:
        for name in ("", _SERVICE):
            await status.set(name, value)

    async def become_ready() -> None:
        await child.warm_up()
        await set_health(health_pb2.HealthCheckResponse.SERVING)
        log.info("ready")

    await set_health(health_pb2.HealthCheckResponse.NOT_SERVING)
    addresses = [listen.bind(server, address) for address in settings.listen]
    await server.start()
    print(*addresses, sep="\n", flush=True)
    gc.freeze()
    warming = asyncio.create_task(become_ready())
    try:
        await stop.wait()
    finally:
        warming.cancel()
        service.end_sessions()
        await server.stop(grace=_STOP_GRACE)
        service.close()


def _stop_at_end_of_stdin() -> None:
    with contextlib.suppress(OSError):
        while os.read(0, 4096):
            pass
    os.kill(os.getpid(), signal.SIGTERM)
