import pytest
import torch
from safetensors.torch import save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from rollfleet.weights.sources import open_source
from tests.sources.checkpoints import assert_same, read, saved, specs
from tests.support.architectures import ARCHITECTURES, build_model, perturb, save_checkpoint


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("loaded", [False, True])
def test_a_module_yields_what_transformers_saves(architecture, loaded, tmp_path):
    model = build_model(architecture)
    if loaded:
        model = AutoModelForCausalLM.from_pretrained(save_checkpoint(architecture, tmp_path))
    served = saved(model)
    assert_same(read(model, served), served)
    assert_same(read(perturb(model), served), saved(model))


@pytest.mark.parametrize("architecture", ["tied", "moe"])
def test_compiled_and_checkpointed_modules_keep_their_names(architecture):
    model = build_model(architecture)
    served = saved(model)
    apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__.endswith("DecoderLayer"))
    model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    assert_same(read(torch.nn.DataParallel(torch.compile(model, backend="eager")), served), served)


def test_one_changed_expert_changes_one_tensor():
    model = build_model("moe")
    served = saved(model)
    model.model.layers[1].mlp.experts.gate_up_proj.data[2, -1, 0] += 1
    changed = [name for name, tensor in read(model, served).items() if not tensor.equal(served[name])]
    assert changed == ["model.layers.1.mlp.experts.2.up_proj.weight"]


@pytest.mark.parametrize("fleet_is_stacked", [False, True])
def test_the_fleets_layout_wins_over_the_one_the_trainer_loaded(fleet_is_stacked, tmp_path):
    original = build_model("moe")
    original.save_pretrained(tmp_path, save_original_format=fleet_is_stacked)
    served = saved(original, save_original_format=not fleet_is_stacked)
    assert_same(read(AutoModelForCausalLM.from_pretrained(tmp_path), served), served)


def test_a_checkpoint_of_the_bare_model_has_no_prefix():
    model = build_model("transposing")
    served = saved(model.transformer)
    assert "wte.weight" in served
    assert_same(read(model, served), served)


def test_renamed_and_transposed_tensors_go_back_to_how_they_were_loaded(tmp_path):
    text = ARCHITECTURES["moe"][1] | {"moe_intermediate_size": 48}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
    config = AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=vision)
    served = {
        name: tensor.transpose(1, 2).contiguous() if ".experts." in name else tensor
        for name, tensor in saved(AutoModelForImageTextToText.from_config(config)).items()
    }
    config.save_pretrained(tmp_path)
    save_file(served, tmp_path / "model.safetensors")
    assert_same(read(AutoModelForImageTextToText.from_pretrained(tmp_path), served), served)


def test_a_tied_head_is_yielded_only_if_it_is_served():
    model = build_model("tied")
    served = saved(model)
    assert "lm_head.weight" not in read(model, served)
    served["lm_head.weight"] = served["model.embed_tokens.weight"]
    assert_same(read(model, served), served)


def test_an_untied_head_and_unknown_parameters_are_left_for_the_publisher_to_refuse():
    model = build_model("tied")
    served = saved(model)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + 1)
    model.value_head = torch.nn.Linear(128, 1, bias=False)
    model.register_buffer("steps", torch.zeros(1))
    assert read(model, served).keys() - served.keys() == {"lm_head.weight", "value_head.weight"}


def test_a_plain_module_is_not_copied():
    model = torch.nn.Sequential(torch.nn.Linear(2, 3))
    tensors = dict(open_source(model, specs(model.state_dict()), adapters=False).tensors())
    assert tensors["0.weight"].data_ptr() == model[0].weight.data_ptr()
    assert not tensors["0.weight"].requires_grad
