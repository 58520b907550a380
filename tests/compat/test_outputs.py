"""From the steps of vLLM's core to the outputs that its handlers read, with no engine."""

import asyncio
import json
import random
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from rollfleet.results import read_group
from rollfleet.wire.samples import Completion, Finished, Tokens
from rollfleet.wire.sampling import Sampling
from rollfleet_runtime.engine.progress import STREAM_GAP_S
from rollfleet_runtime.engine.running import Running
from rollfleet_runtime.engine.sampler import Sampler
from rollfleet_runtime.link.messages import Done, HandedBack, Leg, Stepped
from tests.support.models import byte_tokenizer


def piece_tokenizer():
    """As SentencePiece's: a word's space is part of it, the text's first is dropped, and rare letters are bytes."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "▁a", "▁b", "a", "b", *(f"<0x{byte:02X}>" for byte in "é€".encode())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def request_of(prompt_ids, **params):
    from vllm import SamplingParams

    params = SamplingParams(max_tokens=None, **params)
    return SimpleNamespace(request_id="", sampling_params=params, prompt_token_ids=prompt_ids, prompt_embeds=None)


each_tokenizer = pytest.mark.parametrize(
    ("make", "letters"),
    [
        (byte_tokenizer, [[token] for token in range(512)] + [[1], [2], [260]] * 30),
        (piece_tokenizer, [[1], [2], [3], [4], [5], [6], [7], [8, 9], [10, 11, 12]]),
    ],
)


@each_tokenizer
def test_text_is_what_vllm_makes_of_one_token_at_a_time(make, letters):
    from vllm.v1.engine.detokenizer import IncrementalDetokenizer

    from rollfleet_runtime.compat.translator.spelling import context_of, feed

    tokenizer, rng = make(), random.Random(0)
    for _ in range(300):
        prompt, ids = ([token for each in rng.choices(letters, k=rng.randint(1, 40)) for token in each] for _ in "ab")
        params = {name: rng.random() < 0.7 for name in ("skip_special_tokens", "spaces_between_special_tokens")}
        params |= {"stop": rng.choice([[], ["bab"], ["a b"]]), "min_tokens": rng.choice([0, 9])}
        on_stop_token = rng.random() < 0.3
        theirs = IncrementalDetokenizer.from_new_request(tokenizer, request_of(prompt, **params))
        for count, token in enumerate(ids, 1):
            if theirs.update([token], on_stop_token and count == len(ids)):
                on_stop_token = on_stop_token and count == len(ids)
                break
        context = context_of(prompt, tokenizer, params["skip_special_tokens"])
        ours = IncrementalDetokenizer.from_new_request(tokenizer, request_of(context, **params))
        cut = rng.randrange(count)
        feed(ours, tokenizer, context, ids[:cut], False)
        feed(ours, tokenizer, context, ids[cut:count], on_stop_token)
        assert ours.output_text == theirs.output_text, (prompt, ids, params)


@each_tokenizer
@pytest.mark.parametrize("spelled", [True, False])
@pytest.mark.parametrize("top", [0, 3])
def test_logprobs_in_columns_are_what_vllm_writes_token_by_token(make, letters, spelled, top):
    from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion

    from rollfleet_runtime.compat.translator.choice import Choice, LogprobStyle
    from rollfleet_runtime.compat.translator.columns import accept_columns

    tokenizer, rng = make(), random.Random(0)
    vocabulary = sorted({token for each in letters for token in each})
    accept_columns(serving := OpenAIServingCompletion.__new__(OpenAIServingCompletion))

    def tokens_of(ids):
        rows = [rng.sample(vocabulary, top) for _ in ids]
        odds = {token: rng.choice([-rng.random(), -rng.random(), -np.inf]) for token in vocabulary}
        own, others = [odds[token] for token in ids], [[odds[token] for token in row] for row in rows]
        columns = ((ids, "<i4"), (own, "<f4"), ([0] * len(ids), "<i4"), (rows, "<i4"), (others, "<f4"))
        return Tokens(*(np.array(*column).tobytes() for column in columns))

    def written(steps, in_columns):
        choice = Choice(0, request_of([3], logprobs=top), tokenizer, LogprobStyle(spelled, in_columns))
        asked = {"num_output_top_logprobs": top, "tokenizer": tokenizer, "return_as_token_id": not spelled}
        for output in map(choice.go_on, steps):
            given = {"token_ids": output.token_ids, "top_logprobs": output.logprobs, "initial_text_offset": 7}
            reply = json.loads(serving._create_completion_logprobs(**given, **asked).model_dump_json())
            if not in_columns and spelled:
                # Where tokens share a name, vLLM 0.32 keeps the last logprob, and 0.36 the highest.
                for entry, found in zip(reply["top_logprobs"], output.logprobs, strict=True):
                    for each in found.values():
                        entry[each.decoded_token] = max(entry[each.decoded_token], each.logprob)
            yield reply

    for _ in range(50):
        ids = [token for each in rng.choices(letters, k=rng.randint(1, 30)) for token in each]
        cut = rng.randrange(len(ids))
        steps = [tokens_of(ids[:cut]), tokens_of(ids[cut:])]
        assert list(written(steps, in_columns=True)) == list(written(steps, in_columns=False))


class Bench:
    """A sampler between steps that vLLM encodes, and a list of what the gateway would hear."""

    def __init__(self, *samples):
        self.heard = []
        gateway = SimpleNamespace(send=self.heard.append)
        self._sampler = Sampler(SimpleNamespace(engine_core=None, tokenizer=None), None, gateway)
        for sample in samples:
            self._sampler._running[str(sample.ticket)] = sample
            self._sampler._request_ids[sample.ticket] = str(sample.ticket)

    async def step(self, *tokens, width=1, last=False):
        """`tokens` has a list for each sample. A token's logprob is minus its id, and its mask holds it and 99."""
        from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
        from vllm.v1.outputs import LogprobsLists, SamplingMaskLists
        from vllm.v1.serial_utils import MsgpackDecoder

        from rollfleet_runtime.engine.steps import PackedStep, PackingEncoder

        outputs = []
        for ticket, ids in enumerate(tokens):
            outputs.append(output := EngineCoreOutput(str(ticket), ids))
            output.finish_reason = FinishReason.LENGTH if last else None
            if ids:
                rows = np.array(ids)[:, None] + np.arange(width)
                output.new_logprobs = LogprobsLists(rows, -rows.astype("f4"), np.ones(len(ids), int))
                kept = np.array([[token, 99] for token in ids])
                output.new_sampling_mask = SamplingMaskLists(kept.ravel(), 2 * np.arange(len(ids) + 1))
        frames = PackingEncoder().encode_into(EngineCoreOutputs(outputs=outputs), bytearray())
        await self._sampler.absorb(MsgpackDecoder(PackedStep).decode(frames))


def running(ticket, limit, prefix=None, streams=False, **sampling):
    sample = Running(Leg(ticket, 0, prefix), Sampling(**sampling), True, limit, None)
    sample.streams = streams
    return sample


@pytest.mark.parametrize("width", [2, 100])
async def test_each_sample_gets_its_own_rows_of_a_step(width):
    bench = Bench(running(0, 3), running(1, 1, logprobs=1), running(2, 2, logprobs=1))
    await bench.step([1, 2], [], [3], width=width)
    await bench.step([4], [5], [6], width=width, last=True)
    samples = read_group(Finished(0, None, [done.completion for done in bench.heard]), b"", None).samples
    assert [sample.logprobs for sample in samples] == [[-1, -2, -4], [-5], [-3, -6]]
    assert [sample.top_logprobs for sample in samples] == [None, [{6: -6}], [{4: -4}, {7: -7}]]
    assert samples[0].sampling_mask == [[1, 99], [2, 99], [4, 99]]


async def test_a_stream_that_changes_engines_has_each_token_and_its_mask_once():
    from rollfleet_runtime.compat.translator.choice import Choice, LogprobStyle

    first = Bench(running(0, 7, streams=True))
    for token in (1, 2, 3):
        await first.step([token], last=token == 3)
    assert [type(report) for report in first.heard] == [Stepped, Stepped, HandedBack]
    second = Bench(running(0, 7, first.heard.pop().tokens, streams=True))
    await second.step([4])
    await second.step([5])
    await asyncio.sleep(2 * STREAM_GAP_S)
    await second.step([6])
    await second.step([7], last=True)
    await asyncio.sleep(2 * STREAM_GAP_S)
    *steps, done = first.heard + second.heard
    assert isinstance(done, Done)
    choice = Choice(0, request_of([0]), None, LogprobStyle())
    outputs = [choice.go_on(step.tokens) for step in steps]
    outputs.append(choice.end(msgspec.msgpack.decode(done.completion, type=Completion), False))
    assert [output.token_ids for output in outputs] == [[1], [2, 3], [4, 5], [6, 7]]
    assert [mask for output in outputs for mask in output.sampling_mask.token_ids] == [[n, 99] for n in range(1, 8)]


def test_masks_of_only_some_tokens_are_not_given():
    assert Tokens(ids=bytes(8), masks=np.array([5, -1], "<i4").tobytes()).sampling_mask() is None
