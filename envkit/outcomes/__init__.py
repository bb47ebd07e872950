"""What a step or a reset did to each row of any vector env, whatever its autoreset mode."""

from envkit.outcomes.record import Decoder, Moves, Outcome, merged_infos
from envkit.outcomes.sb3 import stepper_for
from envkit.outcomes.steppers import GymnasiumStepper, Stepper

__all__ = ["Decoder", "GymnasiumStepper", "Moves", "Outcome", "Stepper", "merged_infos", "stepper_for"]
