"""Reference computations of LoRA's delta weights."""

import copy

LORA_A_SUFFIX, LORA_B_SUFFIX = ".lora_A.default.weight", ".lora_B.default.weight"
FAST_SETTINGS = {"lr": 0.02, "lora.rank": 2}


def copy_with_delta_weights(model, delta_weights):
    model = copy.deepcopy(model)
    for name, delta_weight in delta_weights.items():
        model.get_submodule(name).weight.data += delta_weight
    return model


def compute_delta_weights(state_dict):
    return {
        name.removesuffix(LORA_A_SUFFIX): state_dict[name.replace(LORA_A_SUFFIX, LORA_B_SUFFIX)] @ lora_a / 2
        for name, lora_a in state_dict.items()
        if LORA_A_SUFFIX in name
    }
