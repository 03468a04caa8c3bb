"""A user at a kernel's prompts."""

import re
from contextlib import contextmanager
from queue import Empty

from tests.support import wait_until

LATEST = "__import__('nbcluster').current().runs()[-1]"


def next_prompt(kernel, reply):
    """The content of the cell's next request for input, or None if the cell ends first."""
    found = []

    def has_come(reply):
        try:
            request = kernel.client.get_stdin_msg(timeout=0)
        except Empty:
            return False
        if request["parent_header"]["msg_id"] == reply.request:
            found.append(request["content"])
        return bool(found)

    kernel.read(reply, has_come)
    return found[0] if found else None


def converse(kernel, source, *answers):
    """Run a cell that asks for just these answers. Returns its reply, and the prompts' texts."""
    reply, prompts = kernel.start(source), []
    for answer in answers:
        prompt = next_prompt(kernel, reply)
        assert prompt, f"nothing asked for {answer!r}: {reply}"
        prompts.append(prompt["prompt"])
        kernel.client.input(answer)
    assert next_prompt(kernel, reply) is None, reply
    reply.stdout = re.sub(r"\x1b\[[\d;]*m", "", reply.stdout)
    return reply, prompts


def wait_for_prompt(kernel):
    """Of the latest run, which is in the background."""
    wait_until(lambda: kernel.value(f"bool({LATEST}._tracker.record.asked)"))


@contextmanager
def setting(kernel, key, value):
    kernel.run(f"_before = __import__('dask').config.set({{'nbcluster.{key}': {value!r}}})")
    try:
        yield
    finally:
        kernel.run("_before.__exit__(None, None, None)")
