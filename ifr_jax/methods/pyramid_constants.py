"""What `python -m benchmarks.tune_pyramid` learned."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class GroupLogits(NamedTuple):
    """Three numbers for each group of a family.

    Attributes:
        start: The log of its guessed weight, where every spread is 1.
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
        spread_power: A group's guessed weight grows as its own spread to this power.
        lead_power, noise_power: With many images, a group's weight is its prior x lead^lead_power / noise^noise_power.
        doubt: Times `prior_strength`, the degrees of freedom at which the labels are half trusted.
        least_lead, least_noise: Added to the lead and the noise, which few images measure poorly.
        ridge, freedom_power: The scatter is divided by ridge x (its degrees of freedom)^freedom_power.
        noise_allowance: How many times its expected noise is taken off the distance to a class's mean.
        centre_allowance: Over the number of classes, added to that: a mean's noise also moves the groups' centre.
    """

    priors: Mapping[str, GroupLogits]
    spread_power: Any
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
            start=(0.59, 0.57, 0.2, 0.77, -0.18, -0.22, -0.44, -0.6, -0.06, -0.01, -0.16, -0.48),
            slope=(3.81, 3.68, 2.88, 2.61, 4.33, 4.3, 3.51, 0.39, 2.89, 4.08, 3.18, 2.35),
            standing=(0.24, -0.03, -0.37, 0.93, -0.37, -0.47, -0.6, -0.44, 0.42, -0.1, 0.11, 0.73),
        ),
        "tokens": GroupLogits(
            start=(2.14, 0.93, -0.32, 0.65, 0.26, -0.48, -0.61, -0.43, -0.48, -0.72),
            slope=(3.52, 3.49, 3.27, 2.76, 2.17, 2.21, 0.7, 3.23, 2.23, 1.44),
            standing=(0.3, 0.15, -0.3, 0.4, 0.5, -0.32, -0.24, -0.43, 0.33, -0.35),
        ),
        "output": GroupLogits(start=(1.0, 0.0, 0.0), slope=(0.0, 0.0, 0.0), standing=(1.0, 0.0, 0.0)),  # Not learned.
    },
    spread_power=0.654,
    lead_power=4.34,
    noise_power=1.07,
    doubt=303.0,
    least_lead=0.0174,
    least_noise=0.00215,
    ridge=0.0795,
    freedom_power=0.271,
    noise_allowance=1.04,
    centre_allowance=0.984,
)
