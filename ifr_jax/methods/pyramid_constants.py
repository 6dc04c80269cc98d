"""What `python -m benchmarks.tune_pyramid` learned."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Constants(NamedTuple):
    """The numbers in Pyramid's equations.

    Attributes:
        priors: By family, the log of each group's weight where every spread is 1.
        spread_power: A group's prior grows as its spread to this power.
        depth_power: And, for each quarter of depth, as the last stage's spread to this power.
        lead_power, noise_power: With many images, a group's weight is its prior x lead^lead_power / noise^noise_power.
        doubt: Times `prior_strength`, the degrees of freedom at which `lead_power` is halved.
        least_lead, least_noise: Added to the lead and the noise, which few images measure poorly.
        ridge, freedom_power: The scatter is divided by ridge x (its degrees of freedom)^freedom_power.
        noise_allowance: How many times its expected noise is taken off the distance to a class's mean.
        centre_allowance: Over the number of classes, added to that: a mean's noise also moves the groups' centre.
    """

    priors: Mapping[str, Any]
    spread_power: Any
    depth_power: Any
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
        "four stages": (0.94, 0.8, -0.04, 1.47, -0.43, -0.63, -1.04, -0.64, 0.53, -0.28, -0.23, -0.11),
        "tokens": (2.24, 1.04, -0.51, 0.78, 0.18, -0.48, -0.46, -0.45, -1.11, -1.19),
        "output": (1.0, 0.0, 0.0),
    },
    spread_power=0.43,
    depth_power=0.744,
    lead_power=2.64,
    noise_power=0.933,
    doubt=23.4,
    least_lead=0.0544,
    least_noise=0.0037,
    ridge=0.0906,
    freedom_power=0.278,
    noise_allowance=1.09,
    centre_allowance=0.696,
)
