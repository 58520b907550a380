"""From samples to padded tensors."""

import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.doors.timing import SIZES, heading, row
from benchmarks.modelless_fleet import TOKEN
from rollfleet import Batch, Client


def padded_by_torch(groups):
    """The same batch as a trainer would make it from lists."""
    rows = [(torch.tensor(group.prompt_token_ids), sample) for group in groups for sample in group.samples]

    def column(name, fill, dtype):
        tails = ((len(prompt), torch.tensor(getattr(sample, name), dtype=dtype)) for prompt, sample in rows)
        return pad_sequence([torch.cat([tail.new_full([start], fill), tail]) for start, tail in tails], True, fill)

    sequences = [torch.cat([prompt, torch.tensor(sample.token_ids)]) for prompt, sample in rows]
    attention = pad_sequence([torch.ones_like(sequence) for sequence in sequences], True)
    logprobs, versions = column("logprobs", 0, torch.float32), column("versions", -1, torch.int64)
    owners = torch.tensor([at for at, group in enumerate(groups) for _ in group.samples])
    return Batch(pad_sequence(sequences, True), attention, versions >= 0, logprobs, versions, owners)


def run(url):
    heading("To tensors")
    with Client(url, TOKEN) as client:

        def generate(size):
            return client.generate(size.prompts, **size.sampling)

        row("Client.generate, then to_tensors", lambda size: generate(size).to_tensors())
        sampled = {size.name: generate(size) for size in SIZES}
    row("to_tensors alone", lambda size: sampled[size.name].to_tensors())
    for groups in sampled.values():
        torch.testing.assert_close(vars(groups.to_tensors()), vars(padded_by_torch(groups)), rtol=0, atol=0)
    row("to_tensors, once the lists have been read", lambda size: sampled[size.name].to_tensors())
    row("Peer: pad_sequence, on the same lists", lambda size: padded_by_torch(sampled[size.name]))
