"""What a step or a reset did to each row of any vector env, whatever its autoreset mode."""

from envkit.outcomes.record import Outcome, merged_infos
from envkit.outcomes.sb3 import stepper_for
from envkit.outcomes.steppers import Stepper

__all__ = ["Outcome", "Stepper", "merged_infos", "stepper_for"]
