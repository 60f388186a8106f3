"""Learning without Forgetting.

Li and Hoiem 2016, "Learning without Forgetting". Its equation is in distill.py.
"""

COMBINES = "lora+distill"
