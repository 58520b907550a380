"""What a trainer's own forward pass says."""

import torch


@torch.no_grad()
def reference_logits(model, prompt_ids, token_ids, **inputs):
    """A row for each of `token_ids`."""
    ids = torch.tensor([[*prompt_ids, *token_ids]], device=model.device)
    return model(ids, **inputs).logits[0, len(prompt_ids) - 1 : -1].float().cpu()


def reference_logprobs(model, prompt_ids, token_ids, temperature=1.0):
    logprobs = (reference_logits(model, prompt_ids, token_ids) / temperature).log_softmax(-1)
    return logprobs.gather(-1, torch.tensor(token_ids)[:, None])[:, 0].tolist()


def worst_error(models, prompt_ids, sample):
    """The largest gap between a token's logprob and that of `models[version]`, for the version on its label."""
    distinct = {models[version] for version in sample.versions}
    expected = {model: reference_logprobs(model, prompt_ids, sample.token_ids) for model in distinct}
    return max(abs(sample.logprobs[at] - expected[models[version]][at]) for at, version in enumerate(sample.versions))
