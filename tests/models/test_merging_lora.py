"""`MergingLoraLinear` against peft's LoRA layer."""

import pytest
import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import nn

from clbench.models.adapters.lora import ADAPTER_NAME, add_lora, get_lora_factors, get_lora_layers
from clbench.models.blip.plain import convert_to_plain_blip
from support import make_small_blip


def make_lora_layer(merge_on_forward):
    torch.manual_seed(0)
    model = nn.ModuleDict({"site": nn.Linear(24, 40)})
    model.merge_lora_on_forward = merge_on_forward
    add_lora(model, ["site"], rank=4)
    for factor in get_lora_factors(model.site):
        nn.init.normal_(factor)
    return model.site


def compute_output_and_gradients(layer, use_bfloat16):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(5, 7, 24, generator=generator, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
        output = layer(x)
    trainable_parameters = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    loss = (output.float() * torch.randn(output.shape, generator=generator)).sum()
    return [output.float(), *torch.autograd.grad(loss, [x, *trainable_parameters])]


def test_float32_is_bitwise_equal_to_peft():
    layer, peft_layer = make_lora_layer(merge_on_forward=True), make_lora_layer(merge_on_forward=False)
    assert layer.state_dict().keys() == peft_layer.state_dict().keys()
    torch.testing.assert_close(
        compute_output_and_gradients(layer, False), compute_output_and_gradients(peft_layer, False), rtol=0, atol=0
    )


@pytest.mark.parametrize("trainable", ["both", "b", "bias too"])
def test_bfloat16_error_is_below_its_epsilon(trainable):
    layer = make_lora_layer(merge_on_forward=True)
    get_lora_factors(layer)[0].requires_grad_(trainable != "b")
    layer.base_layer.bias.requires_grad_(trainable == "bias too")
    for bfloat16_value, float32_value in zip(
        compute_output_and_gradients(layer, True), compute_output_and_gradients(layer, False), strict=True
    ):
        assert (bfloat16_value - float32_value).norm() / float32_value.norm() < torch.finfo(torch.bfloat16).eps


def test_a_hook_on_a_factor_is_not_skipped():
    layer, peft_layer = make_lora_layer(merge_on_forward=True), make_lora_layer(merge_on_forward=False)
    assert not torch.equal(
        compute_output_and_gradients(layer, True)[0], compute_output_and_gradients(peft_layer, True)[0]
    )
    for module in (layer, peft_layer):
        module.lora_A[ADAPTER_NAME].register_forward_hook(lambda _, inputs, output: 3 * output)
    torch.testing.assert_close(
        compute_output_and_gradients(layer, True), compute_output_and_gradients(peft_layer, True), rtol=0, atol=0
    )


def test_plain_blip_uses_pefts_layer():
    model = convert_to_plain_blip(make_small_blip())
    add_lora(model, list(model.lora_sites()), rank=2)
    assert {type(layer) for layer in get_lora_layers(model).values()} == {LoraLinear}
