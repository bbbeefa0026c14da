"""A backend with NCCL's rules.

It takes device tensors only, and runs on a stream of its own, after the work that was queued before the
call. `wait` orders the current stream and lets the host go on. Where NCCL would hang or corrupt data, because
ranks differ in the order or the sizes of their calls, this raises.
"""

import queue
import threading
import weakref
from collections import Counter
from functools import reduce
from multiprocessing.connection import Client, Listener
from typing import NamedTuple

import torch
import torch.distributed as dist

from tests.accelerator.simulator import memory, streams
from tests.accelerator.simulator.state import PATIENCE, record

NAME = "simccl"
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_DTYPES = _FLOATS | {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64}
_REDUCTIONS = {"SUM": torch.add, "PRODUCT": torch.mul, "MAX": torch.maximum, "MIN": torch.minimum}
# For each job, how many collectives this rank has issued together with each other, over all groups.
_issued = weakref.WeakKeyDictionary()


class Message(NamedTuple):
    call: str  # the collective and all that ranks must agree on
    turn: int  # its place among all the collectives of these two ranks
    data: bytes


class Work(dist.Work):
    def __init__(self, event):
        super().__init__()
        self._event = event

    def wait(self, timeout=None):
        streams.current_stream().wait_event(self._event)
        return True

    def is_completed(self):
        return self._event.query()


class Peer:
    """The link to another rank. A message from it shows that it waits for this rank's side of a collective.

    That makes this rank's device run too, as a real one would while its host is busy with something else.
    """

    def __init__(self, connection):
        self.connection = connection
        self.inbox = queue.SimpleQueue()
        self.issued = queue.SimpleQueue()  # the end of each collective that this rank has launched
        threading.Thread(target=self._listen, name="sim-link", daemon=True).start()

    def _listen(self):
        while True:
            try:
                self.inbox.put(self.connection.recv())
            except (EOFError, OSError):
                self.inbox.put(None)
                return
            end = self.issued.get()
            end.stream.hurry(end.position)

    def receive(self):
        try:
            message = self.inbox.get(timeout=PATIENCE)
        except queue.Empty:
            message = None
        if message is None:
            raise RuntimeError("a rank did not join a collective")
        return message


class Backend(dist.ProcessGroup):
    def __init__(self, options, _):
        super().__init__(options.group_rank, options.group_size)
        self._members = list(options.global_ranks_in_group) or list(range(self.size()))
        self._stream = streams.Stream()
        self._peers = _connect(options.store, self.rank(), self.size())

    def getBackendName(self):
        return NAME

    def allreduce(self, tensors, options):
        (tensor,) = tensors
        name = options.reduceOp.op.name
        return self._start(
            f"all_reduce {name} of {tensor.numel()}",
            tensor,
            tensor,
            split=lambda flat: [flat] * self.size(),
            join=lambda parts: reduce(_REDUCTIONS[name], parts),
        )

    def broadcast(self, tensors, options):
        (tensor,), root = tensors, options.rootRank
        return self._start(
            f"broadcast from {root} of {tensor.numel()}",
            tensor,
            tensor,
            split=lambda flat: [flat] * self.size(),
            join=lambda parts: parts[root],
        )

    def all_gather_single(self, whole, shard, options):
        self._check_shard(whole, shard)
        call = f"all_gather of {whole.numel()}"
        return self._start(call, shard, whole, split=lambda flat: [flat] * self.size(), join=torch.cat)

    def reduce_scatter_single(self, shard, whole, options):
        self._check_shard(whole, shard)
        name = options.reduceOp.op.name
        return self._start(
            f"reduce_scatter {name} of {whole.numel()}",
            whole,
            shard,
            split=lambda flat: flat.tensor_split(self.size()),
            join=lambda parts: reduce(_REDUCTIONS[name], parts),
        )

    def all_to_all_single(self, received, sent, received_sizes, sent_sizes, options):
        row = sent.shape[1:].numel()

        def split(flat):
            return flat.split([row * n for n in sent_sizes]) if sent_sizes else flat.tensor_split(self.size())

        def join(parts):
            if received_sizes and [len(part) for part in parts] != [row * n for n in received_sizes]:
                raise RuntimeError("ranks disagree on the sizes of an all_to_all")
            return torch.cat(parts)

        return self._start("all_to_all", sent, received, split=split, join=join)

    # Their names before torch 2.13.
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    alltoall_base = all_to_all_single

    def _check_shard(self, whole, shard):
        if whole.dtype != shard.dtype or whole.numel() != shard.numel() * self.size():
            raise ValueError("the whole tensor must have the shard's dtype, and world_size times its size")
        offset = shard.data_ptr() - whole.data_ptr()
        if -shard.nbytes < offset < whole.nbytes and offset != self.rank() * shard.nbytes:
            raise ValueError("a shard that overlaps the whole tensor must lie at this rank's place in it")

    def _start(self, call, sent, received, *, split, join):
        """Queues a collective. `split` makes a part for each rank, and `join` the result from theirs."""
        for tensor in (sent, received):
            if not memory.on_device(tensor) or not tensor.is_contiguous():
                raise ValueError(f"{NAME} takes contiguous tensors on the device only")
            if tensor.dtype not in _DTYPES:
                raise TypeError(f"{NAME} does not support {tensor.dtype}")
            memory.record_stream(tensor, self._stream)  # torch keeps them from being reused meanwhile
        record.collectives[call.split()[0]] += 1
        call = f"{call} {sent.dtype}"
        issued = _issued.setdefault(dist.group.WORLD, Counter())
        issued.update(self._members)
        turns = [issued[member] for member in self._members]
        source, target = memory.host_view(sent).view(-1), memory.host_view(received).view(-1)
        self._stream.wait_stream(streams.current_stream())
        self._stream.launch(lambda: target.copy_(join(self._exchange(call, turns, split(source)))))
        end = self._stream.record_event()
        for peer in self._peers.values():
            peer.issued.put(end)
        return Work(end)

    def _exchange(self, call, turns, parts):
        """Sends `parts[r]` to rank r, and returns each rank's part for this one."""
        for rank, peer in self._peers.items():
            data = parts[rank].view(torch.uint8).numpy().tobytes()
            peer.connection.send(Message(call, turns[rank], data))
        messages = {rank: peer.receive() for rank, peer in self._peers.items()}
        received = list(parts)
        for rank, message in messages.items():
            if message.call != call:
                raise RuntimeError(f"ranks disagree: {call} here, but {message.call} on rank {rank}")
            if message.turn != turns[rank]:
                raise RuntimeError(f"ranks disagree on the order of their groups' collectives, at {call}")
            received[rank] = _tensor(message.data, parts[rank].dtype)
        return received


def _tensor(data, dtype):
    return torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)


def _connect(store, rank, size):
    """A link to each other rank, over Unix sockets."""
    peers = {}
    with Listener(family="AF_UNIX", backlog=size) as listener:
        store.set(f"address/{rank}", listener.address)
        for lower in range(rank):
            connection = Client(store.get(f"address/{lower}").decode())
            connection.send(rank)
            peers[lower] = Peer(connection)
        for _ in range(rank + 1, size):
            connection = listener.accept()
            higher = connection.recv()
            peers[higher] = Peer(connection)
    return peers


def register():
    dist.Backend.register_backend(NAME, Backend, extended_api=True, devices=["sim"])
