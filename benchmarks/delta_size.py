"""Bytes sent for real AdamW steps of a real model, beside XOR with zstd. Each delta is checked bit for bit.

    python -m benchmarks.delta_size [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--rates 1e-6 3e-6 1e-5]

The trainer keeps fp32 weights and learns Python's built-in reference text. The fleet's side is bfloat16.
"""

import argparse
from pydoc_data.topics import topics

import msgspec
import torch
import zstandard
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollfleet.weights.regions import Region, as_words
from rollfleet.weights.scan import Scan
from rollfleet.weights.snapshot import Snapshot
from rollfleet.wire.weights import Block, Served, TensorSpec, Update
from rollfleet_runtime.weights.replica import Replica
from rollfleet_runtime.weights.staging_area import StagingArea


def served_words(model):
    return [as_words(parameter.detach().bfloat16().view(-1)) for parameter in model.parameters()]


def scan_of(model, served, snapshot):
    pieces = []
    scan = Scan(served, snapshot, "auto", 1, pieces.append)
    for name, parameter in model.named_parameters():
        scan.add(name, parameter.detach())
    scan.finish()
    return scan, pieces


def measure(name, rate, steps, batches):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    specs = [TensorSpec(name, tuple(parameter.shape), "bfloat16") for name, parameter in model.named_parameters()]
    served = Served(tensors=specs, version=0, oldest_version=0, digests=None, max_lora_rank=None)
    scan, _ = scan_of(model, served, Snapshot())
    held = served_words(model)
    regions = [Region.flat(place, 0, words) for place, words in enumerate(held)]
    replica = Replica(served, regions, StagingArea(torch.device("cpu")))
    for step, batch in enumerate(batches[:steps], 1):
        model(batch[None], labels=batch[None]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        flipped = [old ^ new for old, new in zip(held, served_words(model), strict=True)]
        served.digests = [digest for _, digest in sorted(scan.snapshot.digests.items())]
        scan, pieces = scan_of(model, served, scan.snapshot)
        encoded = [piece() for piece in [*pieces, *scan.uncompared()]]
        blocks = [Block(str(at), len(payload), spans, count) for at, (payload, spans, count) in enumerate(encoded)]
        replica.replay(blocks, {block.name: made.payload for block, made in zip(blocks, encoded, strict=True)}.get)
        assert all(map(torch.equal, held, served_words(model), strict=True)), "the delta is not exact"
        if step % 4 == 0:
            update = msgspec.json.encode(Update(base=step, digests=served.digests, blocks=blocks))
            ours = sum(block.size for block in blocks) + len(update)
            xor = sum(len(zstandard.compress(words.numpy().data, 1)) for words in flipped)
            joined = len(zstandard.compress(torch.cat(flipped).numpy().data, 1))
            changed = sum(int(words.count_nonzero()) for words in flipped)
            print(
                f"rate {rate:g} step {step:2}: {changed / sum(map(len, held)):.2%} changed;"
                f" {ours / changed:.2f} bytes a change, which is {ours / joined:.3f} of XOR with zstd as one stream"
                f" and {ours / xor:.3f} of it tensor by tensor",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-6, 3e-6, 1e-5])
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    text = "\n".join(topics[topic] for topic in sorted(topics))[: 1000 * options.steps]
    batches = torch.tensor(AutoTokenizer.from_pretrained(options.model).encode(text)).split(128)
    for rate in options.rates:
        measure(options.model, rate, options.steps, batches)


if __name__ == "__main__":
    main()
