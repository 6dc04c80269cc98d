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
        "four stages": (0.94, 0.81, -0.04, 1.47, -0.43, -0.63, -1.04, -0.65, 0.53, -0.28, -0.24, -0.12),
        "tokens": (2.24, 1.04, -0.51, 0.79, 0.19, -0.48, -0.46, -0.45, -1.11, -1.19),
        "output": (1.0, 0.0, 0.0),
    },
    spread_power=0.43,
    depth_power=0.746,
    lead_power=2.63,
    noise_power=0.925,
    doubt=24.0,
    least_lead=0.0535,
    least_noise=0.00365,
    ridge=0.095,
    freedom_power=0.299,
    noise_allowance=1.1,
    centre_allowance=0.689,
)
