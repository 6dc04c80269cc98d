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
        ridge, freedom_power, variance_power: The scatter is divided by `ridge` times these powers of its degrees of
            freedom and of the variance within classes.
        noise_allowance: How many times its expected noise is taken off the distance to a class's mean.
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
    variance_power: Any
    noise_allowance: Any


LEARNED = Constants(
    priors={
        "four stages": (1.12, 0.79, 0.28, 1.43, -0.7, -0.37, -1.09, -0.69, 0.38, -0.18, -0.31, -0.26),
        "tokens": (2.28, 1.08, -0.36, 0.74, 0.17, -0.52, -0.57, -0.47, -1.07, -1.22),
        "output": (1.0, 0.0, 0.0),
    },
    spread_power=0.438,
    depth_power=0.764,
    lead_power=3.09,
    noise_power=0.913,
    doubt=21.8,
    least_lead=0.0974,
    least_noise=0.004,
    ridge=0.134,
    freedom_power=0.371,
    variance_power=1.62,
    noise_allowance=1.17,
)
