"""ConStruct-VL: layered LoRAs with adversarial pseudo-replay.

Smith et al. 2023, "ConStruct-VL: Data-Free Continual Structured VL Concepts Learning".
Its equations are in layered_lora.py and pseudo_replay.py.
"""

COMBINES = "layered-lora+pseudo-replay"
