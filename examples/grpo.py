"""GRPO in plain PyTorch, against a running fleet. The model learns to count: "Count up from 7" -> "8 9 0 1 2 3 4 5".

export ROLLFLEET_URL=... ROLLFLEET_TOKEN=...
python examples/grpo.py HuggingFaceTB/SmolLM2-135M-Instruct    # the model in the fleet's manifest
"""

import random
import re
import time
from itertools import pairwise

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollfleet import Batch, Client

GOAL = 8  # Counting this far earns the whole reward.
CLIP = 0.2
ENTROPY_BONUS = 0.03
MICROBATCH = 32


def reward(start: int, text: str) -> float:
    """Half for the right first digit, and half for digits that follow the one before. A short loop earns no more."""
    digits = [start, *map(int, re.findall("[0-9]", text)[:GOAL])]
    counted = {digit for digit, following in pairwise(digits) if following == (digit + 1) % 10}
    return 0.5 * (digits[1:2] == [(start + 1) % 10]) + 0.5 * len(counted) / GOAL


def backward(model: torch.nn.Module, batch: Batch, advantages: torch.Tensor) -> None:
    """Accumulates the gradient of the clipped objective, averaged over all generated tokens."""
    for rows in torch.arange(len(advantages)).split(MICROBATCH):
        ids, generated, sampled_with, advantage = (
            tensor[rows].to(advantages.device) for tensor in (batch.input_ids, batch.mask, batch.logprobs, advantages)
        )
        generated = generated[:, 1:]  # The logits at each position are for the token after it.
        # Padding is on the right, where a causal model never looks.
        distributions = model(input_ids=ids).logits[:, :-1][generated].log_softmax(-1)
        logprobs = distributions.gather(1, ids[:, 1:][generated, None]).squeeze(1)
        entropy = -(distributions.exp() * distributions).sum(-1)
        ratio = (logprobs - sampled_with[:, 1:][generated]).exp()
        advantage = advantage[:, None].expand_as(generated)[generated]
        objective = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
        (-(objective + ENTROPY_BONUS * entropy).sum() / batch.mask.sum()).backward()


def publish_and_wake(fleet: Client, model: torch.nn.Module) -> int:
    torch.cuda.empty_cache()
    fleet.wake_up(["weights"])
    version = fleet.publish(model, same_host=True)
    fleet.wake_up(["kv_cache"])
    return version


def train(
    model_name: str,
    steps: int = 20,
    prompts: int = 4,
    group_size: int = 8,
    max_tokens: int = 16,
    learning_rate: float = 2e-5,
    seed: int = 0,
    take_turns: bool = False,
) -> list[float]:
    """Trains the model that the fleet serves, and returns each step's mean reward.

    With `take_turns`, the engines sleep while it trains, so that the two can share a GPU.
    """
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # The weights stay in float32, where small steps add up. `publish` casts a copy to the served dtype.
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32).to(device)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, weight_decay=0)
    chooser = random.Random(seed)
    history, began = [], time.monotonic()

    with Client() as fleet:
        fleet.publish(model, same_host=take_turns)  # An earlier run may have left other weights there.
        for step in range(1, steps + 1):
            starts = [chooser.randrange(10) for _ in range(prompts)]
            chats = [[{"role": "user", "content": f"Count up from {start}"}] for start in starts]
            groups = fleet.generate(chats, n=group_size, max_tokens=max_tokens, temperature=1.0)
            if take_turns:
                fleet.sleep()

            texts = [tokenizer.batch_decode([s.token_ids for s in g.samples], skip_special_tokens=True) for g in groups]
            rewards = torch.tensor([[reward(start, t) for t in ts] for start, ts in zip(starts, texts, strict=True)])
            advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)

            backward(model, groups.to_tensors(), advantages.flatten().to(device))
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            version = publish_and_wake(fleet, model) if take_turns else fleet.publish(model)

            history.append(rewards.mean().item())
            print(
                f"step {step:3}/{steps}  {time.monotonic() - began:4.0f}s  version {version:<3}  "
                f"reward {history[-1]:.2f} {'#' * round(20 * history[-1]):20}  from {starts[0]}: {texts[0][0][:32]!r}",
                flush=True,
            )
    return history


if __name__ == "__main__":
    typer.run(train)
