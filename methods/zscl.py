"""ZSCL: full fine-tuning, regularized towards the pre-trained model in both predictions and weights.

Zheng et al. 2023, "Preventing Zero-Shot Transfer Degradation in Continual Learning of Vision-Language Models".
Its equations are in reference_distill.py and weight_ensemble.py.
"""

COMBINES = "continual-ft+reference-distill+weight-ensemble"
