"""A real receiver in a process of its own, with no fleet behind it: each version is written to a file."""

from concurrent.futures import Future
from contextlib import closing, contextmanager
from multiprocessing import get_context
from types import SimpleNamespace

import msgspec
from safetensors.torch import save_file

from rollfleet.errors import WeightsError
from rollfleet.weights.handover.sender import Sender
from rollfleet_runtime.handover.inbox import Inbox
from rollfleet_runtime.handover.receiver import Door, receive

MAX_ELEMENTS = 1 << 22


def serve(door, folder, slot_bytes):
    def publish(source, snapshot):
        tensors = {}
        for name, tensor in source.tensors():
            if name == "refused":
                raise WeightsError("refused is not a tensor of the served model")
            tensors[name] = tensor.to("cpu", copy=True)
            device = tensor.device.type
        version = len(list(folder.glob("*.safetensors"))) + 1
        save_file(tensors, folder / f"{version}.safetensors", {"device": device, "snapshot": snapshot})
        published = Future()
        published.set_result(version)
        return published

    link = door.admit()
    receive(link, Inbox(link, MAX_ELEMENTS, slot_bytes), publish)


class Gateway:
    """Stands in for the transport: a request starts a receiver."""

    timeout = 60

    def __init__(self, folder, slot_bytes):
        self._arguments = folder, slot_bytes
        self.receivers = []

    def invite(self):
        context = get_context("forkserver")
        context.set_forkserver_preload([__name__])
        door = Door()
        self.receivers.append(context.Process(target=serve, args=(door, *self._arguments)))
        self.receivers[-1].start()
        return door.invitation

    def request(self, *_):
        return msgspec.json.encode(self.invite())

    def run(self, reply):
        return reply


@contextmanager
def handing_over(folder, slot_bytes=4096):
    gateway = Gateway(folder, slot_bytes)
    try:
        with closing(Sender(gateway)) as sender:
            yield SimpleNamespace(sender=sender, gateway=gateway)
    finally:
        for process in gateway.receivers:
            process.kill()
            process.join()
