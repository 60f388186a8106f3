"""ZAF, the paper's method: an averaged LoRA with the Zero-shot Antidote.

Gao et al. 2024, "Stabilizing Zero-Shot Prediction". Its equations are in ema_lora.py and antidote.py.
"""

COMBINES = "ema-lora+antidote"
