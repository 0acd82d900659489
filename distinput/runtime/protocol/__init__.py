"""The protocol: iterations, buffers, agreement and recovery.

Nothing here uses Ray, threads, asyncio or a clock. What has to wait is a plain coroutine over a `Host`, so
the actors and the simulator in the tests run the same code.
"""
