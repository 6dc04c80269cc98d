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
            start=(0.75, 0.7, 0.18, 0.62, -0.17, -0.23, -0.47, -0.82, -0.09, 0.03, 0.03, -0.53),
            slope=(3.7, 3.61, 2.92, 2.65, 4.31, 4.31, 3.53, 0.67, 2.92, 4.04, 2.98, 2.38),
            standing=(0.25, 0.02, -0.32, 0.95, -0.42, -0.57, -0.61, -0.33, 0.35, -0.18, 0.17, 0.83),
        ),
        "tokens": GroupLogits(
            start=(2.2, 1.06, -0.37, 0.88, 0.12, -0.52, -0.84, -0.29, -0.39, -0.8),
            slope=(3.18, 3.37, 3.33, 2.61, 2.32, 2.34, 0.9, 2.99, 2.23, 1.72),
            standing=(0.15, 0.24, -0.48, 0.34, 0.45, -0.32, 0.07, -0.35, 0.31, -0.24),
        ),
        "output": GroupLogits(start=(1.0, 0.0, 0.0), slope=(0.0, 0.0, 0.0), standing=(1.0, 0.0, 0.0)),  # Not learned.
    },
    spread_power=0.424,
    lead_power=4.55,
    noise_power=1.45,
    doubt=281.0,
    least_lead=0.0245,
    least_noise=0.00513,
    ridge=0.0828,
    freedom_power=0.267,
    noise_allowance=1.05,
    centre_allowance=0.955,
)
