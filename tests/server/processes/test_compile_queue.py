import asyncio

from maskd.server.processes.compile_queue import CompileQueue
from maskd.server.wire import Overloaded


def order_of(tenants, slots, max_queued=99, cancel=()):
    async def main():
        queue, order = CompileQueue(slots, max_queued), []

        async def compile_for(tenant):
            try:
                async with queue.take(tenant):
                    order.append(tenant)
                    await asyncio.sleep(0.001)
            except Overloaded:
                order.append(tenant.upper())

        tasks = [asyncio.create_task(compile_for(tenant)) for tenant in tenants]
        await asyncio.sleep(0)
        for index in cancel:
            tasks[index].cancel()
        await asyncio.wait(tasks)
        assert not queue.queued
        return "".join(order)

    return asyncio.run(main())


def test_tenants_take_turns():
    assert order_of("aaaabbc", slots=1) == "aabcaba"


def test_a_named_tenant_leaves_a_slot_free():
    assert order_of("aaab", slots=2)[:2] == "ab"


def test_the_longest_queue_gives_way():
    assert order_of("aaaab", slots=1, max_queued=3) == "aAaba"


def test_a_cancelled_compile_gives_up_its_place():
    assert order_of("abcd", slots=1, cancel=[0, 2]) == "abd"
