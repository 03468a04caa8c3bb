"""An interrupt before a run has begun."""


def test_an_interrupt_during_shipping_shows_one_line(kernel):
    kernel.run("""
        import time
        class Slow:
            def __reduce__(self):
                print("packing", flush=True)
                time.sleep(1000)
        slow = Slow()
    """)
    reply = kernel.read(kernel.start("%%cluster\nslow"), lambda reply: "packing" in reply.stdout)
    kernel.manager.interrupt_kernel()
    assert kernel.read(reply).traceback == (
        "KeyboardInterrupt: The cell had not reached the workers, so none of it has run."
    )
    kernel.run("%%cluster -n 1\nanswer = 42")
    assert kernel.value("answer") == 42
