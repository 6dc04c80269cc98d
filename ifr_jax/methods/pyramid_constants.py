"""What `python -m benchmarks.tune_pyramid` learned."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class GroupLogits(NamedTuple):
    """Three numbers for each group of a family.

    Attributes:
        start: The log of its guessed weight, where the last stage's spread is 1.
        slope: The guess grows as the last stage's spread to this power.
        standing: The log of its prior weight once the labels have replaced the guess.
    """

    start: Any
    slope: Any
    standing: Any


class Constants(NamedTuple):
    """The numbers in Pyramid's equations.

    Attributes:
        priors: By family.
        lead_power, noise_power: With many images, a group's weight is its prior x lead^lead_power / noise^noise_power.
        doubt: Times `prior_strength`, the degrees of freedom at which the labels are half trusted.
        least_lead, least_noise: Added to the lead and the noise, which few images measure poorly.
        ridge, freedom_power: The scatter is divided by ridge x (its degrees of freedom)^freedom_power.
        noise_allowance: How many times its expected noise is taken off the distance to a class's mean.
        centre_allowance: Over the number of classes, added to that: a mean's noise also moves the groups' centre.
    """

    priors: Mapping[str, GroupLogits]
    lead_power: Any
    noise_power: Any
    doubt: Any
    least_lead: Any
    least_noise: Any
    ridge: Any
    freedom_power: Any
    noise_allowance: Any
    centre_allowance: Any


LEARNED = Constants(
    priors={
        "four stages": GroupLogits(
            start=(5.81, 4.05, 0.57, 0.36, 0.13, 0.21, 0.23, 0.05, -0.16, 0.17, -0.56, -1.35),
            slope=(3.53, 2.46, 0.36, -0.04, 0.3, 0.47, 0.57, 0.63, -0.11, 0.17, -0.93, -1.76),
            standing=(0.21, 0.01, -0.29, 1.08, -0.63, -0.5, -0.81, 0.14, 0.36, -0.49, 0.17, 0.74),
        ),
        "tokens": GroupLogits(
            start=(5.2, 2.95, 0.14, -0.16, 0.03, 0.07, -0.16, -0.18, -0.83, -0.23),
            slope=(3.03, 0.98, 0.59, -0.71, 0.25, 0.48, 0.47, -0.24, -1.29, 0.06),
            standing=(0.19, 0.11, -0.64, 0.37, 0.43, -0.21, 0.38, -0.47, 0.07, -0.24),
        ),
        "output": GroupLogits(start=(1.0, 0.0, 0.0), slope=(0.0, 0.0, 0.0), standing=(1.0, 0.0, 0.0)),  # Not learned.
    },
    lead_power=5.13,
    noise_power=1.64,
    doubt=87.8,
    least_lead=0.0367,
    least_noise=0.000384,
    ridge=0.0843,
    freedom_power=0.266,
    noise_allowance=1.05,
    centre_allowance=0.923,
)
