import copy
import json

import peft
import pytest
import torch

from rollfleet.errors import WeightsError
from rollfleet.weights.sources import open_source
from tests.sources.checkpoints import assert_same, read, saved, specs
from tests.support.architectures import build_model, perturb

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "down_proj"]} | options)


def trained(architecture, config, dtype=torch.float32):
    return perturb(peft.get_peft_model(build_model(architecture, dtype=dtype), config))


def merged(model):
    return saved(copy.deepcopy(model).merge_and_unload())


def adapter_of(model):
    return open_source(model, {}, adapters=True).adapter


EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
METHODS = {
    "lora": ("dense", lora()),
    "biased": ("biased", lora(target_modules=["q_proj"], lora_bias=True)),
    "dora": ("dense", lora(use_dora=True)),
    "rslora": ("tied", lora(use_rslora=True, rank_pattern={"q_proj": 2})),
    "transposing": ("transposing", lora(target_modules=["c_attn"], fan_in_fan_out=True)),
    "embedding": ("dense", lora(target_modules=["embed_tokens", "lm_head"])),
    "saved modules": ("dense", lora(modules_to_save=["lm_head"])),
    "tokens": ("dense", lora(trainable_token_indices=[3, 4])),
    "tied tokens": ("tied", lora(trainable_token_indices=[3, 4])),
    "experts": ("moe", lora(**EXPERTS)),
    "ia3": ("dense", peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])),
}


@pytest.mark.parametrize("method", METHODS)
def test_merging_equals_pefts_own_and_touches_nothing(method):
    architecture, config = METHODS[method]
    model = trained(architecture, config)
    before = copy.deepcopy(model.state_dict())
    served = saved(build_model(architecture))
    for _ in range(2):
        tensors = read(model, served)
        if "lm_head.weight" in tensors and "lm_head.weight" not in served:
            assert_same(tensors.pop("lm_head.weight"), tensors["model.embed_tokens.weight"])
        assert_same(tensors, merged(model))
    assert any(not tensors[name].equal(served[name]) for name in served)
    assert_same(model.state_dict(), before)


def test_autocast_does_not_round_the_merge():
    model = trained("dense", lora(), torch.bfloat16)
    expected = merged(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(read(model, expected), expected)


def test_merged_and_disabled_adapters_give_what_the_forward_pass_uses():
    model = trained("dense", lora())
    expected = merged(model)
    with model.disable_adapter():
        assert_same(read(model, expected), saved(build_model("dense")))
    model.merge_adapter()
    assert_same(read(model, expected), expected)


@pytest.mark.parametrize("method", ["lora", "rslora", "embedding", "experts"])
def test_an_adapter_is_what_peft_saves(method, tmp_path):
    model = trained(*METHODS[method])
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    adapter, from_folder = adapter_of(torch.compile(model, backend="eager")), adapter_of(tmp_path)
    assert_same(adapter.tensors, from_folder.tensors)
    assert json.loads(json.dumps(adapter.config)) == adapter.config
    for key in ("peft_type", "r", "lora_alpha", "rank_pattern", "use_rslora"):
        assert adapter.config[key] == from_folder.config[key]
    perturb(model, seed=1)
    assert_same(adapter.tensors, from_folder.tensors)


def test_only_the_active_adapter_is_sent():
    model = trained("dense", lora())
    model.add_adapter("other", lora(r=2, target_modules=["v_proj"]))
    model.set_adapter("other")
    adapter = adapter_of(model)
    assert adapter.config["r"] == 2
    assert_same(adapter.tensors, peft.get_peft_model_state_dict(model, adapter_name="other"))


def test_an_adapter_added_by_transformers_is_found():
    model = build_model("dense")
    model.add_adapter(lora())
    assert adapter_of(model).tensors.keys() == adapter_of(trained("dense", lora())).tensors.keys()


def test_a_model_without_peft_sends_whole_weights_to_a_fleet_with_adapters():
    model = build_model("dense")
    assert open_source(model, specs(saved(model)), adapters=True).adapter is None


@pytest.mark.parametrize(
    ("method", "cause"), [("ia3", "IA3"), ("saved modules", "modules_to_save"), ("tokens", "trainable_token_indices")]
)
def test_an_adapter_that_engines_cannot_load_is_refused(method, cause):
    with pytest.raises(WeightsError, match=cause):
        adapter_of(trained(*METHODS[method]))


def test_an_adapter_is_refused_when_the_base_is_trained_too():
    model = trained("dense", lora())
    model.get_base_model().model.norm.requires_grad_(True)
    with pytest.raises(WeightsError, match=r"model\.norm\.weight is being trained"):
        adapter_of(model)


def test_an_adapter_is_refused_unless_exactly_one_is_active():
    model = trained("dense", lora())
    with model.disable_adapter(), pytest.raises(WeightsError, match="0 are active"):
        adapter_of(model)
    model.add_adapter("other", lora())
    model.base_model.set_adapter(["default", "other"])
    with pytest.raises(WeightsError, match="2 are active"):
        adapter_of(model)


def test_a_learned_prompt_is_refused():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(WeightsError, match="learns a prompt"):
        read(trained("dense", config), {})


def test_an_adapter_folder_needs_a_fleet_with_adapters(tmp_path):
    trained("dense", lora()).save_pretrained(tmp_path)
    with pytest.raises(WeightsError, match="no `lora`"):
        read(tmp_path, {})
